"""Register layouts of WGMMA fragments: broadcasts into them, and conversions within a thread."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_kernels.common import ptx
from pallas_kernels.common.launch import Ref

MMA_M = 64  # rows of a WGMMA instruction
ATOM_N = 8  # columns of the accumulator's layout atom, in which a thread has two adjacent values
PACKED_N = 32  # columns of an FP8 fragment, of which a thread holds 16 bytes
WGMMA = plgpu.Layout.WGMMA
PACKED = plgpu.Layout.WG_STRIDED((MMA_M * PACKED_N,), 16)
# A thread holds 16 rows of 8 columns. Transposed, eight adjacent threads hold a whole row.
TRANSPOSABLE = plgpu.Layout.TILED(plgpu.Tiling(((128, 128), (16, 32), (8,))), (-4,), (-2, -5), -1)
_TRANSPOSED = plgpu.Layout.TILED(plgpu.Tiling(((128, 128), (32, 16), (8, 16))), (-6,), (-4, -5), -1)


def load_per_row(values: Ref, first_row: Array | int) -> Array:
    """Loads `[MMA_M]` values, each into the threads that hold its row of the accumulator."""
    return plgpu.load(values.at[pl.ds(first_row, MMA_M)], layout=WGMMA.reduce(1), optimized=False)


def broadcast_per_row(values: Array, width: int) -> Array:
    return lax.broadcast_in_dim(values, (MMA_M, width), [0])


def load_per_column(values: Ref, first_column: Array | int, width: int) -> Array:
    """Loads `width` values, and broadcasts them to `[MMA_M, width]`."""
    row = plgpu.load(values.at[pl.ds(first_column, width)], layout=WGMMA.reduce(0), optimized=False)
    return lax.broadcast_in_dim(row, (MMA_M, width), [1])


def transpose_tile(tile: Array) -> Array:
    """Transposes a 128 x 128 `tile` in the layout `TRANSPOSABLE`."""
    return _relayout(tile, TRANSPOSABLE, tile.shape, _TRANSPOSED, lambda v: zip(*v, strict=True))


def pack_fragment(fragment: Array) -> Array:
    """Flattens FP8 `[MMA_M, PACKED_N]`, so that each thread's values are one 16-byte vector."""
    shape = (fragment.size,)
    return _relayout(fragment, WGMMA, shape, PACKED, lambda v: [list(itertools.chain(*v))])


def unpack_fragment(packed: Array) -> Array:
    shape = MMA_M, PACKED_N
    return _relayout(packed, PACKED, shape, WGMMA, lambda v: itertools.batched(v[0], 2))


def get_row_major_layout(per_half: int, interleaved: bool = False) -> Any:
    """For 64 columns. A thread holds `2 * per_half` adjacent ones, or their `interleaved` image."""
    tiles = (4 * per_half, 64), (per_half, 64)
    if interleaved:
        tiling = plgpu.Tiling((*tiles, (8 * per_half,), (8,), (2,)))
        return plgpu.Layout.TILED(tiling, (-7,), (-5, -4, -2), -1)
    return plgpu.Layout.TILED(plgpu.Tiling((*tiles, (2 * per_half,))), (-5,), (-3, -2), -1)


def interleave_columns(values: Array, per_half: int) -> Array:
    """Transposes each `8 * per_half` indices of axis 1 as an `[8, per_half]` matrix, in XLA."""
    return values.reshape(-1, 8, per_half, *values.shape[2:]).swapaxes(1, 2).reshape(values.shape)


def interleave_in_registers(values: Array, per_half: int) -> Array:
    """`interleave_columns`, from `get_row_major_layout` to its interleaved form."""

    def regroup(vectors: list[list[ir.Value]]) -> Iterable[Sequence[ir.Value]]:
        return (vector[j::per_half] for vector in vectors for j in range(per_half))

    layouts = [get_row_major_layout(per_half, interleaved) for interleaved in (False, True)]
    return _relayout(values, layouts[0], values.shape, layouts[1], regroup)


def deinterleave_in_registers(values: Array, per_half: int) -> Array:
    """The inverse of `interleave_in_registers`."""

    def regroup(pairs: list[list[ir.Value]]) -> Iterable[Sequence[ir.Value]]:
        batches = itertools.batched(pairs, per_half)
        return ([pair[half] for half in range(2) for pair in batch] for batch in batches)

    layouts = [get_row_major_layout(per_half, interleaved) for interleaved in (True, False)]
    return _relayout(values, layouts[0], values.shape, layouts[1], regroup)


def _relayout(
    array: Array,
    layout: Any,
    new_shape: tuple[int, ...],
    new_layout: Any,
    regroup: Callable[[list[list[ir.Value]]], Iterable[Sequence[ir.Value]]],
) -> Array:
    """`regroup` makes a thread's new vectors from the elements of its old ones."""
    result_type = plgpu.ShapeDtypeStruct(new_shape, array.dtype, new_layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result_type)
    def convert(_: Any, array: Any) -> Any:
        old_vectors = [list(vector.to_elements(register)) for register in array.registers.flat]
        new_vectors = [
            vector.from_elements(ir.VectorType.get((len(items),), array.mlir_dtype), list(items))
            for items in regroup(old_vectors)
        ]
        return ptx.make_fragment(new_vectors, result_type)

    return convert(array)
