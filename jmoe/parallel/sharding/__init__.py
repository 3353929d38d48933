"""Meshes and partition specs: which device holds which shard."""
