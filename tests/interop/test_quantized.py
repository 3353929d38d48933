"""Quantized checkpoints, against the values that `record_quantized.py` took from each library."""

import json
import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from flax import nnx
from safetensors.numpy import save_file

import jmoe
from jmoe.interop import from_huggingface, to_huggingface
from jmoe.interop.checkpoint import INDEX_FILE, WEIGHTS_FILE
from jmoe.interop.safetensors_files import DTYPES
from jmoe.interop.weights import get_weights
from tests import oracle
from tests.ops.helpers import assert_same_bits
from tests.ops.test_reference import REFERENCE_DIRECTORY
from tests.parallel.meshes import needs_8_devices

CASE_DIRECTORY = REFERENCE_DIRECTORY / "quantized"
CASES = sorted(path.stem for path in CASE_DIRECTORY.glob("*.safetensors"))
BLOCK = "model.layers.0.mlp."


def read_tensors(path):
    entries = safetensors.deserialize(path.read_bytes())
    return {k: np.frombuffer(e["data"], DTYPES[e["dtype"]]).reshape(e["shape"]) for k, e in entries}


def read_case(name):
    path = CASE_DIRECTORY / f"{name}.safetensors"
    with safetensors.safe_open(path, "numpy") as file:
        return read_tensors(path), json.loads(file.metadata()["config"])


def save_checkpoint(directory, tensors, config):
    directory.mkdir()
    save_file(tensors, directory / WEIGHTS_FILE)
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def save_dense_checkpoint(directory, is_fused=False, d_model=64, d_hidden=32):
    """A Qwen3-MoE block of 2 experts, with each tensor of a kind in its own file."""
    random = np.random.default_rng(0)
    shapes = {"gate.weight": (2, d_model)}
    if is_fused:
        shapes["experts.gate_up_proj"] = 2, 2 * d_hidden, d_model
        shapes["experts.down_proj"] = 2, d_model, d_hidden
    for expert in () if is_fused else range(2):
        shapes |= {f"experts.{expert}.{n}_proj.weight": (d_hidden, d_model) for n in ("gate", "up")}
        shapes[f"experts.{expert}.down_proj.weight"] = d_model, d_hidden
    tensors = {BLOCK + k: random.normal(size=s).astype(np.float32) for k, s in shapes.items()}
    index = {key: f"{'up' in key}.safetensors" for key in tensors}
    directory.mkdir()
    for name in set(index.values()):
        save_file({k: v for k, v in tensors.items() if index[k] == name}, directory / name)
    metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
    (directory / INDEX_FILE).write_text(json.dumps({"metadata": metadata, "weight_map": index}))
    config = {"model_type": "qwen3_moe", "num_experts": 2, "num_experts_per_tok": 1}
    config |= {"hidden_size": d_model, "moe_intermediate_size": d_hidden}
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def get_kernels(experts):
    dense = experts.dequantize(jnp.float32)
    return {name: np.asarray(p.kernel[...]) for name, p in dense.get_projections().items()}


@pytest.mark.usefixtures("optimized_compilation")
@pytest.mark.parametrize("name", CASES)
def test_values_equal_the_librarys_and_are_written_back_bit_for_bit(name, tmp_path):
    tensors, config = read_case(name)
    source = save_checkpoint(tmp_path / "source", tensors, config)
    frozen = from_huggingface(source, dtype=jnp.float32)
    assert name.startswith(frozen.experts.format)
    actual = {path: np.asarray(v[...]) for path, v in get_weights(frozen).items()}
    actual |= {f"experts.{n}.kernel": kernel for n, kernel in get_kernels(frozen.experts).items()}
    for key in (key for key in tensors if key.startswith("expected.")):
        values = actual[key.removeprefix("expected.")]
        # ModelOpt decodes the code of -0 as +0.
        assert_same_bits(values + 0 if "modelopt" in name else values, tensors[key])

    packed = re.compile(r"layers.*\.experts\.(?!.*(input_scale|weight_shape))")
    zeros = {k: np.zeros_like(v) if packed.search(k) else v for k, v in tensors.items()}
    to_huggingface(
        {0: frozen}, save_checkpoint(tmp_path / "zeros", zeros, config), tmp_path / "copy"
    )
    assert (tmp_path / "copy" / WEIGHTS_FILE).read_bytes() == (source / WEIGHTS_FILE).read_bytes()


@pytest.mark.parametrize(
    "quantization",
    [
        None,  # It is only in hf_quant_config.json.
        {"quant_algo": "NVFP4", "quant_library": "modelopt"},
        {"quantization": {"quant_algo": "NVFP4"}},
        {"quant_algo": "MIXED_PRECISION", "quant_method": "modelopt_mixed"},
    ],
)
def test_each_form_of_modelopts_config_loads(quantization, tmp_path):
    tensors, config = read_case("nvfp4_modelopt")
    config["quantization_config"] = quantization
    experts = from_huggingface(save_checkpoint(tmp_path / "source", tensors, config)).experts
    assert experts.weight_format == jmoe.WeightFormat("nvfp4")


@pytest.mark.parametrize("scale_count", [1, 2])
def test_fused_experts_with_a_scale_for_each_tensor_or_half(scale_count, tmp_path):
    tensors, config = read_case("block_fp8_fused_e8m0")
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": None}
    key = f"{BLOCK}experts.gate_up_proj"
    scales = np.float32([[3, 5], [7, 9]])[:, :scale_count, None].copy()
    tensors |= {f"{key}_scale_inv": scales, f"{key}_activation_scale": np.ones(2, np.float32)}
    tensors[f"{BLOCK}experts.down_proj_scale_inv"] = np.ones((2, 1, 1), np.float32)
    source = save_checkpoint(tmp_path / "source", tensors, config)
    moe = from_huggingface(source)
    kernels, (gate, up) = get_kernels(moe.experts), np.split(np.float32(tensors[key]).mT, 2, -1)
    assert_same_bits(kernels["gate"], gate * scales[:, :1])
    assert_same_bits(kernels["up"], up * scales[:, -1:])
    to_huggingface({0: moe}, source, tmp_path / "copy")
    assert (tmp_path / "copy" / WEIGHTS_FILE).read_bytes() == (source / WEIGHTS_FILE).read_bytes()
    if scale_count == 1:
        moe.experts.scales["up"][...] = 2 * scales
        with pytest.raises(ValueError, match="one scale for the gate and up projections"):
            to_huggingface({0: moe}, source, tmp_path / "refused")


def test_packed_and_dequantized_layers_compute_the_same(tmp_path):
    source = save_checkpoint(tmp_path / "source", *read_case("mxfp4_gpt_oss"))
    x = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)
    layers = [from_huggingface(source, param_dtype=dtype) for dtype in (None, jnp.float32)]
    oracle.assert_close(*jax.jit(lambda layers: [layer(x)[0] for layer in layers])(layers))


def test_param_dtype_dequantizes_and_only_changed_weights_are_quantized_again(tmp_path):
    tensors, config = read_case("block_fp8")
    source = save_checkpoint(tmp_path / "source", tensors, config)
    moe = from_huggingface(source, param_dtype=jnp.bfloat16)
    assert isinstance(moe.experts.up.kernel, nnx.Param)
    expected = tensors["expected.experts.up.kernel"].astype(jnp.bfloat16)
    assert_same_bits(moe.experts.up.kernel[...], expected)

    moe.shared.down.kernel[...] = -2 * np.asarray(moe.shared.down.kernel[...])
    to_huggingface({0: moe}, source, tmp_path / "copy")
    written = read_tensors(tmp_path / "copy" / WEIGHTS_FILE)
    changed = {key for key in tensors if written[key].tobytes() != tensors[key].tobytes()}
    assert changed == {f"{BLOCK}shared_experts.down_proj.weight{end}" for end in ("", "_scale_inv")}
    reloaded = from_huggingface(tmp_path / "copy").shared.down.kernel[...]
    np.testing.assert_allclose(np.float32(reloaded), np.float32(moe.shared.down.kernel[...]), 0.01)

    moe.experts.down.kernel[...] = -np.asarray(moe.experts.down.kernel[...])
    with pytest.raises(ValueError, match=r"changed experts.*WeightFormat\('block_fp8'"):
        to_huggingface({0: moe}, source, tmp_path / "refused")


@pytest.mark.parametrize(
    "weight_format",
    ["fp8", "mxfp4", "nvfp4", jmoe.WeightFormat("int4", symmetric=False)],
    ids=lambda value: getattr(value, "name", None),
)
def test_frozen_experts_replace_dense_tensors(weight_format, tmp_path):
    source, copy = save_dense_checkpoint(tmp_path / "source"), tmp_path / "copy"
    moe = from_huggingface(source)
    moe.experts = jmoe.FrozenExperts(moe.experts, format=weight_format)
    to_huggingface({0: moe}, source, copy)
    reloaded = from_huggingface(copy)
    jax.tree.map(assert_same_bits, get_kernels(reloaded.experts), get_kernels(moe.experts))
    assert_same_bits(reloaded.router.gate.kernel[...], moe.router.gate.kernel[...])
    files = {path.name: read_tensors(path) for path in copy.glob("*.safetensors")}
    assert json.loads((copy / INDEX_FILE).read_text()) == {
        "metadata": {"total_size": sum(t.nbytes for f in files.values() for t in f.values())},
        "weight_map": {key: name for name, tensors in files.items() for key in tensors},
    }


def test_nvfp4_is_converted_to_the_sources_kind_of_global_scale(tmp_path):
    source = save_checkpoint(tmp_path / "source", *read_case("nvfp4"))
    moe = from_huggingface(source, param_dtype=jnp.float32)
    moe.experts = jmoe.FrozenExperts(moe.experts, format="nvfp4")
    to_huggingface({0: moe}, source, tmp_path / "copy")
    reloaded = from_huggingface(tmp_path / "copy").experts
    assert reloaded.weight_format.global_divisor
    jax.tree.map(assert_same_bits, get_kernels(reloaded), get_kernels(moe.experts))


def test_a_format_that_the_checkpoint_cannot_hold_is_refused(tmp_path):
    moe = from_huggingface(save_checkpoint(tmp_path / "mxfp4", *read_case("mxfp4")))
    fused = save_dense_checkpoint(tmp_path / "fused", True, 32, 32)
    tensors, config = read_case("int4")
    with pytest.raises(ValueError, match=r"needs another format.*WeightFormat\('int4'"):
        layer = from_huggingface(save_checkpoint(tmp_path / "nvfp4", *read_case("nvfp4")))
        to_huggingface(
            {0: layer}, save_checkpoint(tmp_path / "int4", tensors, config), tmp_path / "a"
        )
    moe.experts = jmoe.FrozenExperts(moe.experts.dequantize(), format="int4")
    with pytest.raises(ValueError, match=r"no published layout.*gate_up_proj.*dequantize"):
        to_huggingface({0: moe}, fused, tmp_path / "b")


@needs_8_devices
def test_experts_load_sharded(tmp_path):
    tensors, config = read_case("mxfp4_deepseek_v4")
    source = save_checkpoint(tmp_path / "source", tensors, config)
    with jax.set_mesh(jmoe.make_mesh(data=2, expert=2, tensor=2)):
        sharded = from_huggingface(source)
    assert sharded.experts.kernels["up"].addressable_shards[0].data.shape == (1, 8, 32)
    for path, variable in get_weights(from_huggingface(source)).items():
        assert_same_bits(get_weights(sharded)[path][...], variable[...])


def test_loading_holds_less_than_half_of_the_packed_size_in_temporary_arrays(tmp_path):
    _, config = read_case("block_fp8_fused_e8m0")
    config |= {"hidden_size": 512, "moe_intermediate_size": 512, "num_local_experts": 32}
    tensors = {f"{BLOCK}gate.weight": np.zeros((32, 512), np.float32)}
    for name, rows in {"gate_up": 1024, "down": 512}.items():
        key = f"{BLOCK}experts.{name}_proj"
        tensors[key] = np.zeros((32, rows, 512), jnp.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = np.zeros((32, rows // 8, 64), np.uint8)
    source = save_checkpoint(tmp_path / "source", tensors, config)
    from_huggingface(source)  # Tracing allocates too.
    tracemalloc.start()
    try:
        layer = from_huggingface(source)
        retained, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - retained < sum(array.nbytes for array in jax.tree.leaves(layer)) / 2


UP = f"{BLOCK}experts.1.up_proj."


@pytest.mark.parametrize(
    ("tensors", "quantization", "message"),
    [
        ({f"{UP}weight_scale": None}, {}, "lacks the tensor .*1.up_proj.weight_scale"),
        ({f"{UP}weight_packed": np.zeros((16, 8), np.int32)}, {}, r"is I32 \(16, 8\).*\(16, 4\)"),
        ({f"{UP}weight_g_idx": np.zeros(32, np.int32)}, {}, "has the tensor .*weight_g_idx"),
        ({}, {"transform_config": {"config_groups": {}}}, "config.json has .*transform_config"),
        ({}, {"weight_block_size": 128}, "weight_block_size=128, but jmoe needs two positive"),
    ],
    ids=["no_scales", "8_bits", "activation_order", "transforms", "block_size"],
)
def test_bad_checkpoint(tensors, quantization, message, tmp_path):
    case, config = read_case("int4")
    config["quantization_config"] |= quantization
    tensors = {key: value for key, value in (case | tensors).items() if value is not None}
    with pytest.raises(ValueError, match=message):
        from_huggingface(save_checkpoint(tmp_path / "source", tensors, config))
