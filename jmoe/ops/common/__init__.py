"""Array and quantization helpers that several operations use."""
