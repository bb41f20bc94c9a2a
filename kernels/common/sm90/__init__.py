"""Hopper's building blocks in CUDA C++, and what the launchers of kernels built on them share."""
