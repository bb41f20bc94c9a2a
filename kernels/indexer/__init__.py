"""The indexer's kernels: its selection, and the two halves of its loss."""
