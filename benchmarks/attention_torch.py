"""Attention experts in PyTorch: a sort, `grouped_mm` and variable-length FlashAttention-2."""

import torch
from torch.nn import functional

from benchmarks.baselines import Passes


class PermuteRows(torch.autograd.Function):
    """Copies each row `fan_out` times in sorted order. Its gradient gathers, and never scatters."""

    @staticmethod
    def forward(context, x, order, inverse, fan_out):
        context.saved = inverse, fan_out
        return x.index_select(0, order // fan_out)

    @staticmethod
    def backward(context, d_rows):
        inverse, fan_out = context.saved
        dx = d_rows.index_select(0, inverse)
        return (dx if fan_out == 1 else dx.unflatten(0, (-1, fan_out)).sum(1)), None, None, None


class TorchLayer:
    """Holds the same arrays as the JAX layer, with the tokens flattened to `[B * T, D]`."""

    def __init__(self, shape, weights, x, dy, documents):
        self.shape = shape
        self.weights = [torch.from_dlpack(weight).requires_grad_() for weight in weights]
        self.x, self.dy, documents = (
            torch.from_dlpack(a).flatten(0, 1) for a in (x, dy, documents)
        )
        self.x.requires_grad_()
        sequences = torch.arange(len(self.x), device="cuda") // shape.length
        self.documents = sequences * shape.documents + documents
        # It is read once, so that no timed call waits for the host.
        self.max_length = int(self._sort(self.route()[1])[2].diff().max())

    def make_passes(self):
        def training():
            y = self.apply()
            return y.detach(), *torch.autograd.grad(y, [self.x, *self.weights], self.dy)

        return Passes(torch.no_grad()(self.apply), training)

    def route(self):
        return (self.x @ self.weights[0]).float().topk(self.shape.top_k)

    def apply(self):
        shape, (_, *projections, out) = self.shape, self.weights
        logits, expert_ids = self.route()
        order, inverse, offsets = self._sort(expert_ids)
        stride = shape.batch * shape.documents
        group_ends = offsets[stride::stride].contiguous()
        rows = PermuteRows.apply(self.x, order, inverse, shape.top_k)
        qkv = [torch._grouped_mm(rows, weight, group_ends) for weight in projections]
        heads, *_ = torch.ops.aten._flash_attention_forward(
            *(rows.unflatten(1, (shape.heads, -1)) for rows in qkv),
            *(offsets, offsets, self.max_length, self.max_length, 0.0, bool(shape.causal), False),
        )
        rows = torch._grouped_mm(heads.flatten(1), out, group_ends)
        outputs = PermuteRows.apply(rows, inverse, order, 1).unflatten(0, (-1, shape.top_k))
        return (outputs * logits.softmax(1).to(outputs.dtype)[..., None]).sum(1)

    def compute_reference(self, expert_ids):
        """y and dx of the first sequence in float32, one expert and one document at a time."""
        shape, (router, *weights) = self.shape, (weight.detach() for weight in self.weights)
        x = self.x.detach()[: shape.length].float().requires_grad_()
        expert_ids = torch.from_dlpack(expert_ids).flatten(0, -2)[: shape.length].long()
        gates = (x @ router.float()).gather(1, expert_ids).softmax(1)
        segments = expert_ids * shape.documents + self.documents[: shape.length, None]
        y = torch.zeros_like(x)
        for segment in segments.unique().tolist():
            tokens, choices = (segments == segment).nonzero(as_tuple=True)
            *projections, out = (weight[segment // shape.documents].float() for weight in weights)
            qkv = ((x[tokens] @ w).unflatten(1, (shape.heads, -1)) for w in projections)
            heads = functional.scaled_dot_product_attention(
                *(rows.transpose(0, 1)[None] for rows in qkv), is_causal=bool(shape.causal)
            )
            outputs = heads[0].transpose(0, 1).flatten(1) @ out
            y = y.index_add(0, tokens, gates[tokens, choices, None] * outputs)
        return y.detach(), *torch.autograd.grad(y, x, self.dy[: shape.length].float())

    def measure_errors(self, passes, expert_ids):
        """The relative errors of a layer's y, its y in training and its dx."""
        y, dx = self.compute_reference(expert_ids)
        results = (torch.from_dlpack(a) for a in (passes.forward(), *passes.training()[:2]))
        return [
            float((actual.flatten(0, -2)[: len(y)] - expected).norm() / expected.norm())
            for actual, expected in zip(results, (y, y, dx), strict=True)
        ]

    def _sort(self, expert_ids):
        """Returns the order of the assignments, its inverse, and each segment's first row."""
        stride = self.shape.batch * self.shape.documents
        keys, order = (expert_ids * stride + self.documents[:, None]).flatten().sort(stable=True)
        segments = torch.arange(self.shape.experts * stride + 1, device="cuda")
        return order, order.argsort(), torch.searchsorted(keys, segments, out_int32=True)
