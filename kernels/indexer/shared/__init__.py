"""What the indexer's kernels share."""
