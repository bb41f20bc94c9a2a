"""The ops of `torch.ops.c128`."""
