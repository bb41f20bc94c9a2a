"""The indexer's loss over every visible entry."""
