"""What all Triton kernels share: tile access, TMA descriptors and the launcher."""
