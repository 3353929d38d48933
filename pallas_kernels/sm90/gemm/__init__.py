"""The persistent, warp-specialized GEMM that every grouped GEMM specializes."""
