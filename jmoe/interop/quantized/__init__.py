"""Quantized checkpoints: their published layouts, and loading and writing them."""
