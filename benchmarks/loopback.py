"""Runs one rank of a `shard_map` program on one device, with its collectives looped back.

The program is traced for the full world size, and only the lowering of JAX's collectives changes.
All ranks are taken to hold the same tokens. Integers then arrive exactly as they would, so the rank
does its real amount of work. Floats stay in their send buffer at no cost, so values are arbitrary.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core import primitives
from jax.interpreters import mlir, partial_eval

AXIS = "expert"

# Hides the traced program's mesh from the one-device program that calls it.
_rank_p = core.Primitive("rank_program")
_rank_p.multiple_results = True
_rank_p.def_abstract_eval(
    lambda *_, call_jaxpr: [jax.core.ShapedArray(a.shape, a.dtype) for a in call_jaxpr.out_avals]
)
mlir.register_lowering(
    _rank_p, lambda ctx, *args, **params: mlir.core_call_lowering(ctx, *args, name="rank", **params)
)


class RankProgram(NamedTuple):
    jaxpr: core.Jaxpr  # It takes the constants, and then the inputs.
    constants: list
    input_types: list


def trace_rank(function, rank_count, *shapes):
    """Traces `function` inside a `shard_map`, and removes dead code. `shapes` are one rank's."""
    mesh = jax.sharding.AbstractMesh((rank_count,), (AXIS,), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(
        function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
    )
    with jax.sharding.use_abstract_mesh(mesh):
        outer = jax.make_jaxpr(sharded)(*shapes)
    [equation], values = outer.eqns, dict(zip(outer.constvars, outer.consts, strict=True))
    constants = [
        atom.val if isinstance(atom, core.Literal) else values[atom]
        for atom in equation.invars[: -len(outer.in_avals)]
    ]
    return RankProgram(_remove_dead_code(equation.params["jaxpr"]), constants, outer.in_avals)


def compile_rank(program, rank, rank_count, device, layer_count=1):
    """Compiles `layer_count` runs of a `RankProgram`, as one program.

    It replaces this process's lowering of collectives.
    """

    def all_to_all(parts, **_):
        if jnp.issubdtype(parts.dtype, jnp.integer):
            return jnp.broadcast_to(parts[rank], parts.shape)
        return lax.optimization_barrier(parts)

    for primitive, rule in {
        primitives.all_to_all_p: all_to_all,
        primitives.axis_index_p: lambda **_: jnp.int32(rank),
        primitives.pmin_p: lambda x, **_: x,
        primitives.psum_p: lambda x, **_: x * rank_count,
    }.items():
        mlir.register_lowering(primitive, mlir.lower_fun(rule, multiple_results=False))

    def run_layer(*leaves):
        return _rank_p.bind(*program.constants, *leaves, call_jaxpr=program.jaxpr)

    def run_layers(*leaves):
        def run_next(_, results):  # The barrier makes each layer depend on the previous one.
            return run_layer(*lax.optimization_barrier((leaves, results))[0])

        results = [lax.empty(var.aval.shape, var.aval.dtype) for var in program.jaxpr.outvars]
        return lax.fori_loop(0, layer_count, run_next, results)

    mesh = jax.sharding.Mesh([device], (AXIS,))
    run = run_layer if layer_count == 1 else run_layers
    call = jax.shard_map(run, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in program.input_types]
    return jax.jit(call, in_shardings=jax.NamedSharding(mesh, jax.P())).lower(*shapes).compile()


def count_sent_bytes(jaxpr, overflow_round_count):
    """The bytes that one rank's all-to-alls send to other ranks."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive is primitives.all_to_all_p:
            parts = equation.invars[0].aval
            total += (parts.size - parts.size // parts.shape[0]) * parts.dtype.itemsize
        elif equation.primitive.name == "overflow_rounds" and equation.params["loop"].runs_body:
            body = _remove_dead_code(equation.params["loop"].body)
            total += overflow_round_count * count_sent_bytes(body, 0)
        else:
            for inner in core.jaxprs_in_params(equation.params):
                total += count_sent_bytes(inner, overflow_round_count)
    return total


def _remove_dead_code(jaxpr):
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]
