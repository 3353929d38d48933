"""Mosaic GPU kernels. They take and return arrays: no gradient rules, modules or meshes."""
