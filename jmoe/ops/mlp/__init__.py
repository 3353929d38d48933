"""The expert MLP: its API, JAX primitives and XLA back end."""
