"""Ordinary multi-head and grouped-query attention on a packed batch."""
