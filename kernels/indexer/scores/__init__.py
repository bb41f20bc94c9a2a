"""The indexer's scores of the listed entries."""
