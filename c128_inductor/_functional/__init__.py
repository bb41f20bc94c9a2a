"""The public functions. Each checks its arguments, packs them and hands them to the batch."""
