"""LoRA experts in PyTorch: a sort, and three calls of `grouped_mm` for each projection."""

import jax
import torch
from torch.nn import functional

from benchmarks.attention_torch import PermuteRows
from benchmarks.baselines import Passes


def build_passes(trained, kernels, expert_ids, dy):
    """Takes the JAX arrays of `benchmarks.lora`, with `kernels` in bfloat16."""
    arrays = jax.block_until_ready((trained, kernels, expert_ids, dy))
    trained, kernels, expert_ids, dy = jax.tree.map(torch.from_dlpack, arrays)
    leaves = [leaf.requires_grad_() for leaf in jax.tree.leaves(trained)]
    top_k, expert_count = expert_ids.shape[1], len(kernels["up"])

    def run_layer():
        sorted_ids, order = expert_ids.flatten().sort(stable=True)
        next_ids = torch.arange(1, expert_count + 1, device=sorted_ids.device)
        inverse, group_ends = order.argsort(), torch.searchsorted(sorted_ids, next_ids).int()

        def project(rows, name):
            a, b = trained.adapters[name]
            update = torch._grouped_mm(torch._grouped_mm(rows, a, group_ends), b, group_ends)
            return torch._grouped_mm(rows, kernels[name], group_ends) + update

        rows = PermuteRows.apply(trained.x, order, inverse, top_k)
        outputs = project(functional.silu(project(rows, "gate")) * project(rows, "up"), "down")
        outputs = PermuteRows.apply(outputs, inverse, order, 1).unflatten(0, (-1, top_k))
        return (outputs * trained.weights.to(outputs.dtype)[..., None]).sum(1)

    def training():
        y = run_layer()
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    return Passes(torch.no_grad()(run_layer), training)
