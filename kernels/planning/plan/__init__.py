"""Validates offsets and builds the table of a batch."""
