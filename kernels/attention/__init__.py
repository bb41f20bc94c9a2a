"""The attention kernels: compressed, decode and jagged."""
