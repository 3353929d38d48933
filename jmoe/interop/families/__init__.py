"""The Hugging Face model families: what each one's MoE block computes."""
