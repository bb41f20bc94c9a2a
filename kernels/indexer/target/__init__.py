"""What the indexer learns from: attention's own weights on the listed entries."""
