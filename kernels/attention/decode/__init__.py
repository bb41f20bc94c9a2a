"""Compressed attention for the last few tokens of sequences, over a cache's pages."""
