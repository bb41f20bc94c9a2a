"""A batch: its three forms, its table, and a rank's slice of it."""
