"""Grouped GEMMs: fprop and dgrad have ragged M, and wgrad has ragged K."""
