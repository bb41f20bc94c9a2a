"""The kernels that turn offsets into plans."""
