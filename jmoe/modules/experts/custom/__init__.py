"""Experts that wrap a user's module, and the ways to execute one."""
