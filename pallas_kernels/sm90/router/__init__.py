"""The gate's GEMM, and its fusion with top-k and the routing weights."""
