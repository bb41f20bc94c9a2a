"""What runs a kernel: the choice of a backend, the toolchains and the device."""
