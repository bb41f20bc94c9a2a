"""Compiles a program into a package that holds our kernels and needs only PyTorch."""
