"""Kernels that need Hopper's WGMMA, TMA or thread block clusters."""
