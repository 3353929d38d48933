"""The functions that move and multiply rows, each on Pallas kernels or plain XLA."""

from jmoe.core.backend import Implementation
from jmoe.ops.attention.api import segment_attention
from jmoe.ops.common.quantization import Quantized, move_in_fp8, quantize
from jmoe.ops.common.weight_formats import WeightFormat
from jmoe.ops.dispatch.api import decode, encode, permute, sort_chunks, unpermute
from jmoe.ops.matmul.api import grouped_matmul
from jmoe.ops.mlp.activations import ClampedSwiGLU, GatedActivation
from jmoe.ops.mlp.api import expert_mlp

__all__ = [
    "ClampedSwiGLU",
    "GatedActivation",
    "Implementation",
    "Quantized",
    "WeightFormat",
    "decode",
    "encode",
    "expert_mlp",
    "grouped_matmul",
    "move_in_fp8",
    "permute",
    "quantize",
    "segment_attention",
    "sort_chunks",
    "unpermute",
]
