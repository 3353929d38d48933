"""Runs kernels on the CPU, with race detection. Uninitialized memory reads as NaN."""

import contextlib
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import callback
from jax._src.pallas.mosaic_gpu import core as gpu_core
from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call, shared_memory
from jax._src.state.types import AbstractRef
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import element_access, launch, ptx
from pallas_kernels.sm90.gemm import tile_scheduler
from pallas_kernels.sm90.instructions import (
    cluster,
    cluster_exchange,
    dequantize,
    fragment_layouts,
    gather_copy,
    ldmatrix,
    memory,
    ragged_copy,
    semaphores,
    stores,
    unaligned_copy,
)
from tests.compiling import FAST_COMPILE_OPTIONS, use_cpu_compile_options

SM_COUNT = 4
DETECT_RACES = True
# A real kernel skips no rounding.
COMPILE_OPTIONS = FAST_COMPILE_OPTIONS | {"xla_allow_excess_precision": False}


def start_gather(matrix, rows, column, smem):
    columns = matrix[:, pl.ds(column, smem.size // len(rows))]
    gathered = columns.at[rows].get(mode="fill", fill_value=jnp.nan)
    smem[...] = jnp.where(rows[:, None] >= 0, gathered, 0).reshape(smem.shape)
    plgpu.commit_smem()


def load_transposed(smem):
    """In place, since the oldest interpreter takes no operand from registers."""
    smem[...] = smem[...].reshape(smem.shape[::-1]).T
    plgpu.commit_smem()
    return smem


def scatter_rows(smem, matrix, rows, column):
    values = smem[...]

    @pl.loop(0, len(rows))
    def _(i):
        @pl.when(rows[i] >= 0)
        def _():
            matrix[rows[i], pl.ds(column, smem.shape[1])] = values[i]


def fetch_and_increment(counters, indices, layout):
    matches = indices.reshape(-1, 1) == jnp.arange(counters.shape[0])
    initial, counts = counters[...], matches.cumsum(0, dtype=jnp.int32)
    counters[...] = initial + counts[-1]
    return jnp.where(matches, initial + counts, 0).sum(1).reshape(indices.shape) - 1


def gather_elements(matrix, rows, columns, layout):
    return matrix[...].at[rows, columns].get(mode="fill", wrap_negative_indices=False)


def load_row_or_zero(matrix, row, start, size, layout):
    return jnp.where(row >= 0, matrix[jnp.maximum(row, 0), pl.ds(start, size)], 0)


def scatter_elements(target, indices, values, layout):
    indices, values = jax.lax.sort_key_val(indices.ravel(), values.ravel())

    @pl.loop((indices < 0).sum(), len(indices))
    def _(i):
        target[indices[i]] = values[i]


def store_in_bounds(matrix, rows, columns, values, layout):
    """One store for each row, whose `columns` are consecutive."""
    row_count, width = matrix.shape
    size = min(values.shape[1], width)
    start = jnp.minimum(columns[0, 0], width - size)
    skipped = columns[0, 0] - start  # These columns belong to the previous tile.

    @pl.loop(0, (rows[:, 0] < row_count).sum())
    def _(i):
        pl.when(skipped == 0)(
            lambda: matrix.at[rows[i, 0], pl.ds(start, size)].set(values[i, :size])
        )

        @pl.loop(0, jnp.where(skipped > 0, size - skipped, 0))
        def _(j):
            matrix[rows[i, 0], columns[i, j]] = values[i, j]


def add_to_counters(counters, indices, layout):
    counters[...] += (indices.reshape(-1, 1) == jnp.arange(counters.shape[0])).sum(0)


def exchange_rows(blocks, row_count, received, barrier):
    """The CTAs of a cluster are threads, which exchange their rows on the host."""
    count, sent = cluster_exchange.CTA_COUNT, {}
    all_ctas = threading.Barrier(count, timeout=60)

    def exchange(rank, rows):
        sent[int(rank)] = np.asarray(rows)
        all_ctas.wait()
        owned = np.stack([sent[source][int(rank) :: count] for source in range(count)], axis=1)
        all_ctas.wait()
        return owned.reshape(rows.shape)

    rows = jnp.hstack(blocks)[: received.shape[0]]
    rows = jnp.where(jnp.arange(len(rows))[:, None] < row_count, rows, jnp.nan)
    result_type = jax.ShapeDtypeStruct(rows.shape, rows.dtype)
    received[...] = jax.pure_callback(
        exchange, result_type, jax.lax.axis_index(cluster.CTA_AXIS), rows
    )


def arrive_at_barrier(barriers, index):
    plgpu.barrier_arrive(barriers.at[index])


def schedule_round_robin(counter, scheduler, tile_count):
    """One of the orders that the atomic counter may produce."""
    value = tile_count * jax.lax.axis_size("cluster") + jax.lax.axis_index("cluster")
    scheduler.queue[tile_count % tile_scheduler.QUEUE_DEPTH] = value


def load_ragged_rows(x, rows, column, smem, barriers, index):
    head = jnp.pad(take_range(x[:, rows.head], rows, smem.shape[0]), ((0, 0), (0, 64)))
    smem[...] = jax.lax.dynamic_slice_in_dim(head, column, 64, axis=1)
    plgpu.commit_smem()


def load_unaligned_tile(weights, start, smem, barriers, index):
    padded = jnp.pad(weights[start[0]], [(0, size) for size in smem.shape])
    smem[...] = jax.lax.dynamic_slice(padded, start[1:], smem.shape)
    plgpu.commit_smem()


def load_ragged_vector(x, rows, smem):
    smem[...] = take_range(x[rows.head], rows, smem.shape[0])


def take_range(values, rows, count):
    indices = rows.first_row + jnp.arange(count)
    return values.at[jnp.where(indices < rows.end_row, indices, len(values))].get(
        mode="fill", fill_value=0
    )


def store_ragged_rows(x, rows, column, smem):
    """One store for each set bit of the row count, since each store is a slow callback."""
    values, count = (
        smem[...][:, : x.shape[2] - column],
        jnp.clip(rows.end_row - rows.first_row, 0, 64),
    )
    for size in (64, 32, 16, 8, 4, 2, 1):

        @pl.when(count & size != 0)
        def _(size=size):
            offset = count & -(2 * size)
            window = pl.ds(rows.first_row + offset, size), rows.head, pl.ds(column, values.shape[1])
            x[window] = jax.lax.dynamic_slice_in_dim(values, offset, size)


def schedule_ctas_round_robin(counter, word, tile_count):
    value = tile_count * jax.lax.axis_size("cta") + jax.lax.axis_index("cta")
    word[...] = jax.lax.bitcast_convert_type(value, jnp.float32)


def start_strided_gather(matrix, rows, column, smem):
    columns = column + jnp.arange(smem.size // len(rows))
    values = jnp.pad(matrix[...], (0, 1))[rows[:, None], jnp.minimum(columns, matrix.shape[1])]
    smem[...] = values.reshape(len(rows), smem.shape[0], -1).swapaxes(0, 1)
    plgpu.commit_smem()


def store_accumulator_transposed(values, smem, column, warp_stride):
    for warp, part in enumerate(jnp.split(values.T, 4, axis=1)):
        smem[: len(part), pl.ds(column + warp * warp_stride, 16)] = part


def deinterleave_columns(values, per_half):
    return values.reshape(len(values), -1, per_half, 8).mT.reshape(values.shape)


def load_fragments(tile, k):
    """Dequantizes the whole tile with the kernel's bit operations, and permutes it as it does."""
    (box_count, row_count, _), per_half = tile.codes.shape, tile.values_per_half
    words = tile.codes[...].reshape(box_count * row_count, -1).view(jnp.int32)
    pairs = [dequantize.expand_codes(words, i, tile.dtype) for i in range(per_half)]
    values = jnp.stack([pair.view(jnp.bfloat16) for pair in pairs], -1).reshape(len(words), -1)

    def broadcast(name):
        stored = tile.factors[name][...][..., :row_count]
        per_block = jnp.broadcast_to(stored, (*stored.shape[:2], row_count)).mT.reshape(
            len(words), -1
        )
        return per_block.repeat(values.shape[1] // per_block.shape[1], 1)

    if tile.dtype == jnp.int4:
        values -= broadcast("biases") if "biases" in tile.factors else dequantize.INT4_BIAS
    else:  # A CPU would flush the subnormal values, so this rebiases their exponents by hand.
        bits = values.view(jnp.uint16).astype(jnp.int32)
        exponents, mantissas = (bits >> 7) & 0xFF, (bits & 0x7F) / 128
        deficit = dequantize.get_exponent_deficit(tile.dtype)
        values = jnp.ldexp(mantissas + (exponents > 0), jnp.maximum(exponents, 1) + deficit - 127)
        values = jnp.where(bits >> 15, -values, values)
    scales = sum(broadcast(name).astype(jnp.float32) for name in tile.factors if name != "biases")
    values = fragment_layouts.interleave_columns(values * scales, per_half).astype(jnp.bfloat16)
    if tile.shares_words:
        values = values.reshape(len(values), 4, 2, 16).swapaxes(1, 2).reshape(values.shape)
    fragments = jnp.split((values.T if tile.transposed else values)[:, k : k + 64], 2)
    return [lambda fragment=fragment: fragment for fragment in fragments]


def call_with_numpy(*arguments, callback, **_):
    """JAX would put each argument on a device first, which is a third of the time."""
    return [np.asarray(result) for result in callback(*map(np.array, arguments))]


def convert_index(value):
    """The interpreter's own version does not take NumPy's arrays."""
    return value if isinstance(value, jax.core.Tracer) else int(value)


def interpret(function, *arguments):
    """The interpreter cannot run PTX or a store to an accumulator, so those are mocked."""
    contexts = [  # Python allows about 20 in one `with`.
        use_cpu_compile_options(COMPILE_OPTIONS),
        mock.patch.object(callback, "io_callback_impl", call_with_numpy),
        mock.patch.object(shared_memory, "_to_int", convert_index),
        mock.patch.multiple(
            gather_copy,
            start_gather=start_gather,
            start_strided_gather=start_strided_gather,
            scatter_rows=scatter_rows,
            fence_gathers=lambda: None,
            arrive_after_gathers=arrive_at_barrier,
        ),
        mock.patch.multiple(
            element_access,
            fetch_and_increment=fetch_and_increment,
            gather_elements=gather_elements,
            load_row_or_zero=load_row_or_zero,
            scatter_elements=scatter_elements,
            store_in_bounds=store_in_bounds,
            add_to_counters=add_to_counters,
        ),
        mock.patch.object(cluster_exchange, "exchange_rows", exchange_rows),
        mock.patch.multiple(
            tile_scheduler,
            allocate_counter=lambda: None,
            increment_into_smem=schedule_ctas_round_robin,
            increment_and_broadcast=schedule_round_robin,
        ),
        mock.patch.multiple(
            ragged_copy,
            start_load=load_ragged_rows,
            start_store=store_ragged_rows,
            start_vector_load=load_ragged_vector,
        ),
        mock.patch.object(unaligned_copy, "start_multicast_load", load_unaligned_tile),
        mock.patch.multiple(  # CTAs run in order, so a wait is already satisfied.
            semaphores,
            allocate_semaphores=lambda _: mock.MagicMock(),
            signal_stores=lambda _: None,
            wait_for_stores=lambda *_: None,
        ),
        mock.patch.object(dequantize, "load_fragments", load_fragments),
        mock.patch.multiple(
            stores,
            store_transposed=store_accumulator_transposed,
            store_strided=lambda values, target, layout: target.__setitem__(..., values),
        ),
        mock.patch.object(ptx, "sync_warpgroup", lambda: None),
        mock.patch.object(memory, "prefetch_to_l2", lambda _: None),
        mock.patch.object(cluster, "arrive_in_cluster", arrive_at_barrier),
        mock.patch.multiple(
            fragment_layouts,
            transpose_tile=jnp.transpose,
            pack_fragment=jnp.ravel,
            interleave_in_registers=fragment_layouts.interleave_columns,
            deinterleave_in_registers=deinterleave_columns,
            unpack_fragment=lambda packed: packed.reshape(-1, fragment_layouts.PACKED_N),
        ),
        mock.patch.multiple(
            ldmatrix, load_transposed=load_transposed, restore_row_order=lambda values: values
        ),
        mock.patch.object(gpu_core.WGMMAAbstractAccumulatorRef, "_setitem", AbstractRef._setitem),
        mock.patch.object(launch, "get_sm_count", lambda: SM_COUNT),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=DETECT_RACES)),
    ]
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        try:
            results = jax.block_until_ready(jax.jit(function)(*arguments))
            assert not (DETECT_RACES and interpret_pallas_call.get_races().races_found)
        finally:
            interpret_pallas_call.reset_gpu_interpret_mode_state()
    return jax.device_get(results)  # Indexing a JAX array would compile a program.
