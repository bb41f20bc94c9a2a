"""The public functions. Each checks its arguments, packs them and calls an op."""
