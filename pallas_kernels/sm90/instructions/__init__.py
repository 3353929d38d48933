"""Inline PTX and the SMEM and register layouts of Hopper."""
