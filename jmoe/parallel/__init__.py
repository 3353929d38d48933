"""Parallelism on a mesh: the sharding of weights and tokens, and the token dispatcher."""

from jmoe.parallel.dispatcher.all_to_all import exchange, exchange_back
from jmoe.parallel.dispatcher.strategy import Strategy
from jmoe.parallel.multihost import pad_batch
from jmoe.parallel.sharding.manual_axes import token_axes
from jmoe.parallel.sharding.mesh import make_mesh, mesh_axes

__all__ = [
    "Strategy",
    "exchange",
    "exchange_back",
    "make_mesh",
    "mesh_axes",
    "pad_batch",
    "token_axes",
]
