"""Dispatch and combine: their API, JAX primitives and XLA back end."""
