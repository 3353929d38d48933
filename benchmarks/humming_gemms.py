"""Humming 0.1.22's two MXFP4 GEMMs as a baseline, with no router, sort, activation or combine."""

import functools
import itertools
import json

BATCH_COUNT = 64
MAX_ERROR = 0.15  # The reference has the weights before quantization.


def build_humming_calls(shape, token_counts, has_bias):
    """Maps each T to a call of both GEMMs, with other random experts each time, and its error."""
    import torch

    _, d_model, d_hidden, experts, top_k = shape
    torch.manual_seed(0)
    calls, errors = {count: [] for count in token_counts}, dict.fromkeys(token_counts, 0.0)
    batches = {
        count: torch.rand(BATCH_COUNT, count, experts, device="cuda").topk(top_k).indices.int()
        for count in token_counts
    }
    for d_in, d_out, reads_per_row in [(d_model, 2 * d_hidden, top_k), (d_hidden, d_model, 1)]:
        weights = torch.randn(experts, d_out, d_in, dtype=torch.bfloat16, device="cuda") / d_in**0.5
        layer = _make_layer(weights, has_bias)
        for count, ids in batches.items():
            rows = torch.randn(count * top_k // reads_per_row, d_in, device="cuda").bfloat16()
            gemms = [_bind_gemm(layer, rows, batch, reads_per_row) for batch in ids]
            expected = (weights[ids[0, 0, 0]] @ rows[0]).float()
            error = (gemms[0]()[0] - expected).norm() / expected.norm()
            errors[count] = max(errors[count], float(error))
            calls[count].append(itertools.cycle(gemms))
    if not all(error < MAX_ERROR for error in errors.values()):
        raise RuntimeError(f"Humming's relative errors, by token count, are {errors}")
    return {count: functools.partial(_run_next, calls[count]) for count in token_counts}, errors


def _run_next(cycles):
    return [next(cycle)() for cycle in cycles]


def _make_layer(weights, has_bias):
    from humming.layer import HummingLayer

    layer = HummingLayer(
        shape_n=weights.shape[1],
        shape_k=weights.shape[2],
        weight_config={"dtype": "float4e2m1", "scale_dtype": "float8e8m0", "group_size": 32},
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        num_experts=len(weights),
        has_bias=has_bias,
        torch_dtype=weights.dtype,
    ).cuda()
    layer.load_from_unquantized(weights)
    if has_bias:
        layer.bias.data.normal_(std=0.01)
    layer.transform()
    return layer


def _bind_gemm(layer, rows, expert_ids, reads_per_row):
    """An indexed GEMM with Humming's own choice of tiles for this many assignments."""
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    tuning = get_heuristics_config(layer.humming_config, expert_ids.numel(), gemm_type="indexed")
    indices = generate_moe_tensors(
        expert_ids, layer.num_experts, "indexed", tuning["block_shape"][0]
    )
    return functools.partial(
        layer,
        rows,
        **dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), indices[2:], strict=True)),
        top_k=reads_per_row,
        compute_config=json.dumps({"gemm_type": "indexed"}),
        tuning_config=json.dumps(tuning),
    )
