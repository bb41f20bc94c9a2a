"""DeepSeek-V4's compressed attention as PyTorch ops: differentiable, ragged and compilable."""
