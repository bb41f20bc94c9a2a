"""The compressor's kernels, for training and for serving."""
