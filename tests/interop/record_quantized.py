"""Records tests/reference/quantized: checkpoints with each library's own dequantized weights.

It needs torch, transformers, compressed-tensors and nvidia-modelopt:

    python -m tests.interop.record_quantized
"""

import functools
import json
from pathlib import Path
from unittest import mock

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

DIRECTORY = Path(__file__).parent.parent / "reference" / "quantized"
NUM_EXPERTS = 2
PROJECTIONS = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}

# Each quantizer maps a weight `[N, K]` to its tensors, by name, and its float32 values.


def quantize_block_fp8(weight, block=128, scale_format="float", scale_name="weight_scale_inv"):
    """transformers converts only whole blocks, so the weight is padded, and the result cropped."""
    config = FineGrainedFP8Config(weight_block_size=(block, block), scale_fmt=scale_format)
    quantizer, (rows, columns) = FineGrainedFP8HfQuantizer(config), weight.shape[-2:]
    padded = torch.nn.functional.pad(weight, (0, -columns % block, 0, -rows % block))
    data, scales = Fp8Quantize(quantizer).convert({"x.weight": padded}).values()
    values = Fp8Dequantize(quantizer)._dequantize_one(data, scales, torch.float32)
    return {"weight": data[..., :rows, :columns], scale_name: scales}, values[..., :rows, :columns]


def make_random_mxfp4(shape):
    """Neither library quantizes to MXFP4 on a CPU, so these are random bytes."""
    *leading, columns = shape
    data = torch.randint(256, (*leading, columns // 2), dtype=torch.uint8)
    return data, torch.randint(100, 130, (*leading, columns // 32), dtype=torch.uint8)


def quantize_deepseek_fp4(weight):
    data, scales = make_random_mxfp4(weight.shape)
    data, scales = data.view(torch.int8), scales.view(torch.float8_e8m0fnu)
    values = Fp8Dequantize(None)._dequantize_one(data, scales, torch.float32)
    return {"weight": data, "scale": scales}, values


def quantize_modelopt(weight):
    # ModelOpt 0.49 applies this decorator on import, and torch 2.16 does not have it.
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        from modelopt.torch.quantization.qtensor import NVFP4QTensor
    quantized, scales, global_scale = NVFP4QTensor.quantize(weight.clone(), 16)
    options = {"scale": scales, "double_scale": global_scale, "block_sizes": {-1: 16}}
    tensors = {"weight": quantized._quantized_data, "input_scale": torch.tensor(0.5)}
    tensors |= {"weight_scale": scales, "weight_scale_2": global_scale}
    return tensors, quantized.dequantize(torch.float32, **options)


def quantize_compressed_tensors(weight, storage, arguments, dtype):
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    state = {"weight": weight.to(dtype)}
    if storage == "nvfp4-pack-quantized":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    groups = state["weight"].unflatten(-1, (-1, arguments.group_size or weight.shape[1]))
    global_scale = state.get("weight_global_scale")
    scales, zero_points = calculate_qparams(
        groups.amin(-1), groups.amax(-1), arguments, global_scale
    )
    state |= {"weight_scale": scales, "weight_zero_point": zero_points}
    compressor = BaseCompressor.get_value_from_registry(storage)
    tensors = compressor.compress(state, scheme)
    values = compressor.decompress(tensors, scheme)["weight"]
    if global_scale is None:
        return tensors, values.float()
    # `decompress` returns bfloat16. This is the same call for float32.
    codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape)
    scales = tensors["weight_scale"].float()
    exact = dequantize(codes, scales, None, arguments, torch.float32, global_scale)
    assert torch.equal(exact.to(values.dtype), values)
    return tensors, exact


def make_weight(*shape):
    return torch.randn(shape) * torch.rand(*shape[:-1], 1) / 4


def make_mlp(module, quantize, d_model, d_hidden, projections=PROJECTIONS):
    """Returns an MLP's tensors, and for each projection its values as `[K, N]`."""
    tensors, kernels = {}, {}
    for projection, name in projections.items():
        shape = (d_model, d_hidden) if projection == "down" else (d_hidden, d_model)
        stored, values = quantize(make_weight(*shape))
        tensors |= {f"{module}.{name}.{suffix}": tensor for suffix, tensor in stored.items()}
        kernels[projection] = values.T
    return tensors, kernels


def make_block(prefix, quantize, d_model, d_hidden, quantize_shared=None, projections=PROJECTIONS):
    sizes = d_model, d_hidden, projections
    mlps = [make_mlp(f"{prefix}experts.{e}", quantize, *sizes) for e in range(NUM_EXPERTS)]
    tensors = {key: tensor for stored, _ in mlps for key, tensor in stored.items()}
    tensors[f"{prefix}gate.weight"] = make_weight(NUM_EXPERTS, d_model).bfloat16()
    for projection in projections:
        tensors[f"expected.experts.{projection}.kernel"] = torch.stack(
            [k[projection] for _, k in mlps]
        )
    if quantize_shared is not None:
        stored, kernels = make_mlp(f"{prefix}shared_experts", quantize_shared, *sizes)
        tensors |= stored | {f"expected.shared.{name}.kernel": k for name, k in kernels.items()}
    return tensors


def save_case(name, tensors, model_type, quantization, **config):
    _, d_model, d_hidden = tensors["expected.experts.up.kernel"].shape
    config |= {"model_type": model_type, "hidden_size": d_model, "num_experts_per_tok": 1}
    config |= {"moe_intermediate_size": d_hidden, "intermediate_size": d_hidden}
    config |= {"num_local_experts": NUM_EXPERTS, "quantization_config": quantization}
    tensors = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    save_file(tensors, DIRECTORY / f"{name}.safetensors", {"config": json.dumps(config)})


def record_deepseek():
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    prefix = "model.layers.0.mlp."
    tensors = make_block(prefix, quantize_block_fp8, 131, 3, quantize_block_fp8)
    tensors[f"{prefix}gate.e_score_correction_bias"] = torch.zeros(NUM_EXPERTS)
    save_case("block_fp8", tensors, "deepseek_v3", fp8, n_group=1, topk_group=1)

    shared = functools.partial(quantize_block_fp8, scale_format="ue8m0", scale_name="scale")
    projections = {"gate": "w1", "up": "w3", "down": "w2"}
    tensors = make_block("layers.0.ffn.", quantize_deepseek_fp4, 64, 32, shared, projections)
    tensors["layers.0.ffn.gate.bias"] = torch.zeros(NUM_EXPERTS)
    options = {"num_hash_layers": 0, "expert_dtype": "fp4"}
    save_case("mxfp4_deepseek_v4", tensors, "deepseek_v4", fp8 | {"scale_fmt": "ue8m0"}, **options)


def record_fused_fp8(d_model=20, d_hidden=16, block=8):
    tensors = {"model.layers.0.mlp.gate.weight": make_weight(NUM_EXPERTS, d_model)}
    kernels = {}
    for name, shape in {"gate_up": (2 * d_hidden, d_model), "down": (d_model, d_hidden)}.items():
        stored, values = quantize_block_fp8(make_weight(NUM_EXPERTS, *shape), block, "ue8m0")
        key, kernels[name] = f"model.layers.0.mlp.experts.{name}_proj", values.mT
        tensors |= {key: stored["weight"], f"{key}_scale_inv": stored["weight_scale_inv"]}
    kernels["gate"], kernels["up"] = kernels.pop("gate_up").chunk(2, -1)
    tensors |= {f"expected.experts.{name}.kernel": kernel for name, kernel in kernels.items()}
    fp8 = {"quant_method": "fp8", "weight_block_size": [block, block], "scale_fmt": "ue8m0"}
    save_case("block_fp8_fused_e8m0", tensors, "qwen3_moe", fp8)


def record_gpt_oss(d_model=64, d_hidden=32):
    prefix, kernels = "model.layers.0.mlp.", {}
    tensors = {f"{prefix}router.weight": make_weight(NUM_EXPERTS, d_model)}
    tensors[f"{prefix}router.bias"] = torch.randn(NUM_EXPERTS)
    for name, shape in {"gate_up": (2 * d_hidden, d_model), "down": (d_model, d_hidden)}.items():
        data, scales = make_random_mxfp4((NUM_EXPERTS, *shape))
        key, blocks = f"{prefix}experts.{name}_proj", data.unflatten(-1, (-1, 16))
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        tensors[f"{key}_bias"] = make_weight(NUM_EXPERTS, shape[0]).bfloat16()
        kernels[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    kernels["gate"], kernels["up"] = kernels.pop("gate_up").unflatten(-1, (-1, 2)).unbind(-1)
    tensors |= {f"expected.experts.{name}.kernel": kernel for name, kernel in kernels.items()}
    save_case("mxfp4_gpt_oss", tensors, "gpt_oss", {"quant_method": "mxfp4"})


def record_compressed_tensors(name, storage, sizes, dtype=torch.bfloat16, **arguments):
    arguments = QuantizationArgs(**{"num_bits": 4, "strategy": "group"} | arguments)
    options = {"storage": storage, "arguments": arguments, "dtype": dtype}
    quantize = functools.partial(quantize_compressed_tensors, **options)
    group = {"targets": ["Linear"], "weights": arguments.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    tensors = make_block("model.layers.0.mlp.", quantize, *sizes)
    save_case(name, tensors, "qwen3_moe", config | {"format": storage})


def record_all():
    torch.manual_seed(0)
    DIRECTORY.mkdir(exist_ok=True)
    record_deepseek()
    record_fused_fp8()
    record_gpt_oss()
    tensors = make_block("model.layers.0.mlp.", quantize_modelopt, 32, 16)
    save_case("nvfp4_modelopt", tensors, "qwen3_moe", {"quant_method": "modelopt"})
    record = record_compressed_tensors
    record("int4", "pack-quantized", (32, 16), group_size=16)
    record("int4_asymmetric", "pack-quantized", (20, 12), torch.half, group_size=4, symmetric=False)
    record("int4_channel", "pack-quantized", (19, 13), torch.float32, strategy="channel")
    nvfp4 = {"type": "float", "strategy": "tensor_group", "scale_dtype": torch.float8_e4m3fn}
    record("nvfp4", "nvfp4-pack-quantized", (32, 16), torch.float32, group_size=16, **nvfp4)
    mxfp4 = {"type": "float", "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
    record("mxfp4", "mxfp4-pack-quantized", (32, 32), group_size=32, **mxfp4)


if __name__ == "__main__":
    record_all()
