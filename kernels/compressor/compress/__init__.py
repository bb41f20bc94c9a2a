"""Pools each group of tokens into an entry."""
