"""Attention to the keys that each token lists."""
