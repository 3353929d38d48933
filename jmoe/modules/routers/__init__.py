"""Routers, and the parts that they are configured with."""
