"""Variable-length FlashAttention on sorted rows, and the projections of attention experts."""
