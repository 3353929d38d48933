"""SonicMoE 0.1.2 as a baseline.

`SONIC_TUNE=mini`, the default, tunes each matmul over the three to five tiles that are fastest at
the fine, qwen3, olmoe and mixtral shapes. `SONIC_TUNE=full` keeps SonicMoE's own autotuning,
which takes minutes per shape.
"""

import os

import jax.numpy as jnp

from benchmarks.baselines import Passes

# (tile_m, tile_n, pingpong), in clusters of two CTAs
_TILES = {(128, 256, False), (128, 128, True), (256, 128, False)}
_EXTENDED_TILES = _TILES | {(128, 192, True), (256, 192, False)}
# (BLOCK_H, BLOCK_K, num_warps)
_COMBINE_CONFIGS = {(1024, 1, 4), (2048, 1, 8), (512, 2, 4), (512, 8, 4)}


def build_sonic_moe(shape, weights, x, dy):
    os.environ.setdefault("QUACK_COMPILE_WORKERS", "1")
    import sonicmoe
    import torch

    if {"mini": True, "full": False}[os.environ.get("SONIC_TUNE", "mini")]:
        _restrict_autotuning()
    interleaved = jnp.stack([weights.gate.mT, weights.up.mT], 2).reshape(
        shape.experts, -1, shape.d_model
    )
    arrays = x, weights.router.T, interleaved, weights.down.mT
    leaves = [torch.from_dlpack(array).clone().requires_grad_() for array in arrays]
    dy, stream = torch.from_dlpack(dy), torch.cuda.current_stream().cuda_stream

    def layer(inference):
        x, router, up, down = leaves
        operands = x, router, up.permute(1, 2, 0), None, down.permute(1, 2, 0), None
        swiglu = sonicmoe.enums.ActivationType.SWIGLU
        return sonicmoe.moe_TC_softmax_topk_layer(
            *operands, shape.top_k, stream, swiglu, inference
        )[0]

    def training():
        y = layer(inference=False)
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    return Passes(torch.no_grad()(lambda: layer(inference=True)), training)


def _restrict_autotuning():
    from quack import gemm_interface as gemms
    from quack.gemm_config import GemmConfig
    from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel as combine

    cluster = {"cluster_m": 2, "cluster_n": 1, "is_dynamic_persistent": False}
    for gemm, tiles in [
        (gemms.gemm_tuned, _EXTENDED_TILES),
        (gemms.gemm_gated_tuned, _EXTENDED_TILES),
        (gemms.gemm_dgated_tuned, _TILES),
    ]:
        allowed = [GemmConfig(tile_m=m, tile_n=n, pingpong=p, **cluster) for m, n, p in tiles]
        gemm.configs = [config for config in gemm.configs if config.kwargs["config"] in allowed]
    combine.configs = [
        c
        for c in combine.configs
        if (c.kwargs["BLOCK_H"], c.kwargs["BLOCK_K"], c.num_warps) in _COMBINE_CONFIGS
    ]
