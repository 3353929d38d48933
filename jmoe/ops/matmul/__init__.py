"""The grouped GEMM: its API, JAX primitives and XLA back end."""
