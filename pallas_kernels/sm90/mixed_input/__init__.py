"""The grouped GEMM whose weights are the A operand: for packed weights, and for few tokens."""
