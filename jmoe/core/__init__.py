"""Back-end selection, primitives and validation: infrastructure with no MoE logic."""
