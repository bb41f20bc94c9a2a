"""Attention over a sliding window, the earlier entries and a sink."""
