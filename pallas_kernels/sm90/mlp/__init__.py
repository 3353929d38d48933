"""The fused expert MLP, in 16 bits and in FP8."""
