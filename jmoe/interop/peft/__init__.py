"""Reads and writes the adapters of `LoRAExperts` in the format of Hugging Face PEFT."""
