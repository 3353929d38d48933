"""Loads packed weights from SMEM, and dequantizes them into WGMMA's A operand in registers.

`ldmatrix` gives each thread 32-bit words whose halves hold P values each: 4 in a 4-bit format, and
2 in FP8. Value j of both halves becomes one register of two bfloat16. That permutes the packed
axis within each 16 bytes, as `fragment_layouts.interleave_columns` does.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.common import ptx
from pallas_kernels.common.launch import WARPGROUP_SIZE, Ref
from pallas_kernels.interface.quantization import E2M1
from pallas_kernels.sm90.instructions.fragment_layouts import MMA_M, WGMMA

FRAGMENT_K = 64  # A fragment is [MMA_M, FRAGMENT_K].
INT4_BIAS = 136  # `expand_codes` adds this to an int4.
_INT4_BIAS_BITS = 0x4308
_BOTH_HALVES = 0x10001
_FRAGMENT = plgpu.ShapeDtypeStruct((MMA_M, FRAGMENT_K), jnp.dtype("bfloat16"), WGMMA)


class PackedTile(NamedTuple):
    """One consumer's weights in one stage: `MMA_M` features for each of two accumulators.

    Attributes:
        codes: swizzled bytes of the stored matrix. `[2, MMA_M, K bytes]`, or if `transposed`,
            `[1, K, the bytes of 2 * MMA_M features]`.
        factors: bfloat16 `[2 or 1, blocks, padded rows]`, for equal blocks of each row of `codes`:
            `"scales"`; any `"remainders"` of rounding them; and any `"biases"`, which are
            `INT4_BIAS` plus the zero points. With one row, each fragment has one value of each.
        dtype: that of the packed values.
        transposed: whether K runs along the rows of `codes`.
    """

    codes: Ref
    factors: dict[str, Ref]
    dtype: Any
    transposed: bool

    @property
    def values_per_half(self) -> int:
        return count_values_per_half(self.dtype)

    @property
    def shares_words(self) -> bool:
        """Whether each word holds values of both accumulators. They then alternate by 16."""
        return self.transposed and self.values_per_half == 4


def count_values_per_half(dtype: Any) -> int:
    return 4 if dtype in (E2M1, jnp.int4) else 2


def expand_codes(words: Any, index: int, dtype: Any) -> Any:
    """Value `index` of both halves of int32 `words`, as two bfloat16.

    An int4 is offset by `INT4_BIAS`. A float's exponent is not rebiased, so it is too small by
    `get_exponent_deficit` bits. That keeps subnormal codes exact.
    """
    if dtype == jnp.int4:
        return ((words >> 4 * index) & _repeat(0xF)) ^ _repeat(_INT4_BIAS_BITS)
    if dtype == E2M1:  # The product has one copy for the sign, and one for the magnitude.
        shift = 4 * (index % 2)
        codes = (words >> 8 * (index // 2)) & _repeat(0xF << shift)
        return (codes * (0x1040 >> shift)) & _repeat(0x81C0)
    signs, magnitudes = (words, words >> 4) if index else (words << 8, words << 4)
    magnitudes &= _repeat(0x07F0)
    is_nan = (magnitudes + _repeat(0x10)) & _repeat(0x0800)  # Only the largest code carries.
    return (signs & _repeat(0x8000)) | (magnitudes + is_nan * 15)


def get_exponent_deficit(dtype: Any) -> int:
    return int(jnp.finfo(dtype).minexp - jnp.finfo(jnp.bfloat16).minexp)


def load_fragments(tile: PackedTile, k: int) -> Iterator[Callable[[], Array]]:
    """For each accumulator, loads the words of its fragment at `k`, and yields its dequantization.

    The words take a fraction of the registers that the fragment will.
    """
    for accumulator in range(2):
        if accumulator == 0 or not tile.shares_words:
            words = _load_words(tile, accumulator, k)
        yield functools.partial(_dequantize, tile, accumulator, *words)


def _load_words(tile: PackedTile, accumulator: int, k: int) -> list[Array]:
    """A thread's words of `codes`, and then of each of `factors`: one for each 8x8 matrix."""
    per_half, row_bytes = tile.values_per_half, tile.codes.shape[2]
    _, block_count, block_pitch = tile.factors["scales"].shape
    span, block_size = 8 * per_half, row_bytes * per_half // 2 // block_count  # A span is 16 bytes.
    matrix_count = FRAGMENT_K // 8 if tile.transposed else 2 * FRAGMENT_K // span

    def locate_matrix(index: Any, warp: Any) -> tuple[Any, Any]:
        """Its first row in `codes`, and its 16-byte column."""
        if tile.transposed:
            return k + 8 * index, warp + 4 * accumulator
        return 16 * warp + 8 * (index & 1), k // span + (index >> 1)

    def load_codes(codes: ir.Value, thread: Any, first_matrix: int) -> list[ir.Value]:
        row, column = locate_matrix(first_matrix + ((thread >> 3) & 3), thread >> 5)
        row += thread & 7
        vector = row * (row_bytes // 16) + (
            column ^ (row & 7 if row_bytes == 128 else row >> 1 & 3)
        )
        shape = "m8n8.x4.trans" if tile.transposed else "m8n8.x4"
        instruction = f"ldmatrix.sync.aligned.{shape}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
        return ptx.emit_words(instruction, ptx.get_vector_address(codes, vector), result_count=4)

    def load_factors(factors: ir.Value, thread: Any) -> list[ir.Value]:
        if block_pitch > 1:
            return [load_factor(factors, thread, matrix) for matrix in range(matrix_count)]
        block = accumulator if tile.transposed else k // FRAGMENT_K
        return [_load_halves(factors, utils.c(block, thread.mlir_dtype), count=1)] * matrix_count

    def load_factor(factors: ir.Value, thread: Any, matrix: int) -> ir.Value:
        row, column = locate_matrix(matrix, thread >> 5)
        quad, lane = (thread >> 2) & 7, thread & 3
        row += 2 * lane if tile.transposed else quad
        block = column * (span // block_size)
        if block_size < span:
            block += quad >> 2 if tile.transposed else lane >> 1
        index = (row + block * block_pitch).registers.item()
        return _load_halves(factors, index, count=1 + tile.transposed)

    box = 0 if tile.transposed else accumulator
    refs = [ref.at[box] for ref in (tile.codes, *tile.factors.values())]
    size = matrix_count * WARPGROUP_SIZE
    words_type = plgpu.ShapeDtypeStruct(
        (size,), jnp.dtype("int32"), plgpu.Layout.WG_STRIDED((size,), 1)
    )
    codes_type = plgpu.RefType((plgpu.SwizzleTransform(row_bytes),))  # type: ignore[abstract]

    @plgpu.inline_mgpu(
        arg_types=(codes_type, *[plgpu.RefType()] * (len(refs) - 1)),
        return_type=[words_type] * len(refs),
    )
    def load(_: Any, codes: ir.Value, *factors: ir.Value) -> list[Any]:
        thread, matrices = ptx.get_thread_in_warpgroup(), range(matrix_count)
        words = [[word for m in matrices[::4] for word in load_codes(codes, thread, m)]]
        words += [load_factors(array, thread) for array in factors]
        vector_type = ir.VectorType.get((1,), ir.IntegerType.get_signless(32))
        return [
            ptx.make_fragment([utils.bitcast(word, vector_type) for word in array], words_type)
            for array in words
        ]

    return load(*refs)


def _load_halves(smem: ir.Value, index: ir.Value, count: int) -> ir.Value:
    """A word of two adjacent 16-bit values, or of one value twice."""
    address = utils.getelementptr(utils.memref_ptr(smem), [index], ir.BF16Type.get())
    repeated = "{ .reg .b16 half; ld.shared.b16 half, [$1]; mov.b32 $0, {half, half}; }"
    instructions = "ld.shared.b32 $0, [$1];" if count == 2 else repeated
    return ptx.emit_words(instructions, address, result_count=1)[0]


def _dequantize(tile: PackedTile, accumulator: int, *arrays: Array) -> Array:
    per_half, layout = tile.values_per_half, plgpu.Layout.WG_STRIDED(arrays[0].shape, 1)

    def find_source(column_group: int, row_half: int) -> tuple[int, int]:
        """The matrix that a register comes from, and the index of its values in each half."""
        if tile.transposed:
            return column_group, row_half + 2 * accumulator * tile.shares_words
        return column_group // per_half * 2 + row_half, column_group % per_half

    @plgpu.inline_mgpu(arg_types=(layout,) * len(arrays), return_type=_FRAGMENT)
    def dequantize(_: Any, *arrays: Any) -> Any:
        i32, registers = ir.IntegerType.get_signless(32), []

        for position in itertools.product(range(FRAGMENT_K // 8), range(2)):
            matrix, index = find_source(*position)
            codes, *factors = (utils.bitcast(array.registers.flat[matrix], i32) for array in arrays)
            values = expand_codes(ptx.wrap_scalar(codes), index, tile.dtype).registers.item()
            values = _scale_pair(values, tile.dtype, dict(zip(tile.factors, factors, strict=True)))
            registers.append(utils.bitcast(values, ir.VectorType.get((2,), ir.BF16Type.get())))
        return ptx.make_fragment(registers, _FRAGMENT)

    return dequantize(*arrays)


def _scale_pair(values: ir.Value, dtype: Any, factors: dict[str, ir.Value]) -> ir.Value:
    """Turns a result of `expand_codes` into two weights, which are rounded once."""

    def apply(operation: str, *operands: ir.Value | int) -> ir.Value:
        words = [utils.c(_repeat(x), values.type) if isinstance(x, int) else x for x in operands]
        instruction = f"{operation}.rn.bf16x2 $0, $1, $2{', $3' * (len(words) == 3)};"
        return utils.inline_ptx(instruction, *words, result_types=values.type)

    if dtype == jnp.int4:
        values = apply("sub", values, factors.get("biases", _INT4_BIAS_BITS))
    else:
        values = apply("mul", values, (127 + get_exponent_deficit(dtype)) << 7)
    if "remainders" not in factors:
        return apply("mul", values, factors["scales"])
    return apply("fma", values, factors["scales"], apply("mul", values, factors["remainders"]))


def _repeat(half: int) -> int:
    """The int32 that has these 16 bits in both halves."""
    return (half * _BOTH_HALVES + 2**31) % 2**32 - 2**31
