"""The pooling that both compressors use."""
