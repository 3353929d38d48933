"""The steps of a router, whose kernels give a token the same bits in any batch."""
