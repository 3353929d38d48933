"""Attention within segments of rows: its API, JAX primitives and XLA back end."""
