"""Utilities for the kernels of every GPU generation."""
