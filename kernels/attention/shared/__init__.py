"""What the attention kernels share, in CUDA (`hopper`) and in Triton (`flash`)."""
