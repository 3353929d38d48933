"""Benchmarks for one GPU, except `cpu`. Run them as modules: `python -m benchmarks.layer`."""

import os

# PyTorch baselines run in this process too, so JAX must not preallocate the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.6")
