"""Selects the entries that the indexer scores highest."""
