import json
import socket
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import huggingface_hub.errors
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import jmoe
from jmoe.interop import from_huggingface, to_huggingface
from jmoe.interop.checkpoint import INDEX_FILE, WEIGHTS_FILE, Checkpoint
from jmoe.interop.weights import get_weights
from tests.ops.helpers import assert_same_bits
from tests.ops.test_reference import (
    REFERENCE_DIRECTORY,
    assert_matches,
    load_case,
    parametrize_cases,
)
from tests.parallel.meshes import needs_8_devices

MIXTRAL, BLOCK_PREFIX = "hf_mixtral.npz", "model.layers.0.block_sparse_moe."


def load_tensors(name, dtype="float32"):
    return {key: value.astype(dtype) for key, value in load_case(name)[0].items() if "." in key}


def get_layer_index(name):
    return int("switch" in name)


def save_checkpoint(directory, name, tensors=None, files=1, **config):
    """Writes a case as a checkpoint. With several files, the last has another layer's tensor."""
    directory.mkdir()
    tensors = load_tensors(name) if tensors is None else tensors
    config = (
        json.loads((REFERENCE_DIRECTORY / name).with_suffix(".config.json").read_text()) | config
    )
    (directory / "config.json").write_text(json.dumps(config))
    if files == 1:
        save_file(tensors, directory / WEIGHTS_FILE, {"format": "pt"})
        return directory
    index = {key: f"part-{i % (files - 1)}.safetensors" for i, key in enumerate(tensors)}
    index["lm_head.weight"], tensors = "rest.safetensors", tensors | {"lm_head.weight": np.ones(3)}
    for file in set(index.values()):
        save_file({k: v for k, v in tensors.items() if index[k] == file}, directory / file)
    (directory / INDEX_FILE).write_text(json.dumps({"weight_map": index}))
    return directory


def read_all_tensors(directory):
    return {
        (p.name, k): v for p in directory.glob("*.safetensors") for k, v in load_file(p).items()
    }


def assert_same_weights(actual, expected):
    assert get_weights(actual).keys() == get_weights(expected).keys()
    for path, weight in get_weights(expected).items():
        assert_same_bits(get_weights(actual)[path][...], weight[...])


@parametrize_cases("hf")
def test_matches_transformers(name, tmp_path):
    case, dims, _ = load_case(name)
    moe = from_huggingface(save_checkpoint(tmp_path / "model", name), layer=get_layer_index(name))

    @jax.jit
    def run_layer(moe, x):
        y, vjp_function, stats = jax.vjp(moe, x, has_aux=True)
        choices = moe.router(x.reshape(dims["T"], -1))
        order = jnp.argsort(choices.expert_ids)
        weights = jnp.take_along_axis(choices.weights, order, axis=1)
        results = {"y": y, "grad_x": vjp_function(case["dy"])[0], "expert_weights": weights}
        return results | {"router_logits": choices.logits}, choices.expert_ids, stats.dropped

    results, ids, dropped = jax.device_get(run_layer(moe, case["x"]))
    assert_matches(results, case, exact=())
    kept = case["expert_ids"] >= 0
    np.testing.assert_array_equal(np.sort(ids)[kept], case["expert_ids"][kept])
    assert dropped == np.sum(~kept)


@parametrize_cases("hf")
@pytest.mark.parametrize(("dtype", "files"), [("float32", 1), ("bfloat16", 3)])
def test_round_trip_is_bit_exact(name, dtype, files, tmp_path):
    layer, tensors = get_layer_index(name), load_tensors(name, dtype)
    source = save_checkpoint(tmp_path / "source", name, tensors, files)
    zeros = save_checkpoint(
        tmp_path / "zeros", name, {k: np.zeros_like(v) for k, v in tensors.items()}, files
    )
    moe = from_huggingface(source, layer)
    assert moe.experts.up.kernel.dtype == dtype
    to_huggingface({layer: moe}, zeros, tmp_path / "copy")
    jax.tree.map(assert_same_bits, read_all_tensors(tmp_path / "copy"), read_all_tensors(source))
    assert_same_weights(from_huggingface(tmp_path / "copy", layer), moe)


@needs_8_devices
@pytest.mark.parametrize("name", [MIXTRAL, "hf_gpt_oss.npz", "hf_granitemoe.npz"])
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_loads_sharded(name, axis_type, tmp_path):
    directory = save_checkpoint(tmp_path / "model", name)
    with jax.set_mesh(jax.make_mesh((2, 2, 2), ("data", "expert", "tensor"), (axis_type,) * 3)):
        moe = from_huggingface(directory)
        to_huggingface({0: moe}, directory, tmp_path / "copy")
        if name == MIXTRAL:
            case = load_case(name)[0]
            y, _ = moe(case["x"], strategy="gather_weights")
            assert_matches({"y": y}, case, exact=())
    assert moe.experts.up.kernel.sharding.spec == jax.P("expert", "data", "tensor")
    assert moe.experts.down.kernel.sharding.spec == jax.P("expert", "tensor", "data")
    assert_same_weights(moe, from_huggingface(directory))
    jax.tree.map(assert_same_bits, read_all_tensors(tmp_path / "copy"), read_all_tensors(directory))


def test_downloads_and_reads_only_what_it_needs(tmp_path, monkeypatch):
    tensors = load_tensors(MIXTRAL)
    other_layer = {key.replace(".0.block", ".10.block"): -value for key, value in tensors.items()}
    directory, fetched, keys = (
        save_checkpoint(tmp_path / "hub", MIXTRAL, tensors | other_layer, 3),
        set(),
        set(),
    )

    def download(name, file, revision):
        assert (name, revision) == ("some/model", "v2")
        if not (directory / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        fetched.add(file)
        return directory / file

    read = Checkpoint.read_tensor
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(
        Checkpoint, "read_tensor", lambda s, key, *a: keys.add(key) or read(s, key, *a)
    )
    from_huggingface("some/model", 10, revision="v2")
    assert fetched == {"config.json", INDEX_FILE, "part-0.safetensors", "part-1.safetensors"}
    assert keys == other_layer.keys()


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The snapshot directory of a sharded `some/model`, in a Hub cache in offline mode."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("A network access."))
    repository, commit = tmp_path / "models--some--model", "a" * 40
    for name in ("refs", "snapshots", "trees", f".no_exist/{commit}"):
        (repository / name).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    return save_checkpoint(repository / "snapshots" / commit, MIXTRAL, files=3)


def record_missing_file(snapshot, name):
    (snapshot.parents[1] / ".no_exist" / snapshot.name / name).touch()


@pytest.mark.parametrize("name", ["config.json", INDEX_FILE, "part-1.safetensors"])
def test_offline_loading_names_the_uncached_file(snapshot, name):
    assert_same_weights(from_huggingface("some/model"), from_huggingface(snapshot))
    (snapshot / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"{name} of some/model is not in the .* cache"):
        from_huggingface("some/model")


def test_offline_loading_of_a_repository_without_safetensors(snapshot):
    (snapshot / INDEX_FILE).unlink()
    for name in (WEIGHTS_FILE, INDEX_FILE):
        record_missing_file(snapshot, name)
    with pytest.raises(FileNotFoundError, match="save_pretrained"):
        from_huggingface("some/model")


@pytest.mark.parametrize("has_file_list", [False, True])
def test_offline_writing_names_the_uncached_file(snapshot, has_file_list, tmp_path):
    moe, destination = from_huggingface("some/model"), tmp_path / "copy"
    names = ["tokenizer_config.json", "vocab.json" if has_file_list else "tokenizer.json"]
    if has_file_list:
        files = {name: {"size": 2, "blob_id": "0"} for name in [*names, "pytorch_model.bin"]}
        file_list = snapshot.parents[1] / "trees" / f"{snapshot.name}.json"
        file_list.write_text(json.dumps({"format_version": 1, "files": files}))
    for name in names:
        with pytest.raises(FileNotFoundError, match=f"{name} of some/model is not in the .* cache"):
            to_huggingface({0: moe}, "some/model", destination)
        assert not destination.exists()
        (snapshot / name).write_text("{}")
    to_huggingface({0: moe}, "some/model", destination)
    assert {path.name for path in destination.iterdir()} == {p.name for p in snapshot.iterdir()}


def test_a_tilde_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(save_checkpoint(tmp_path / "model", MIXTRAL))
    moe = from_huggingface(".")
    to_huggingface({0: moe}, ".", "~/tuned")
    assert not Path("~").exists()
    assert_same_weights(from_huggingface(Path("~/tuned")), moe)
    to_huggingface({0: moe}, "~/tuned", Path("~/copy"))
    assert_same_weights(from_huggingface(tmp_path / "copy"), moe)
    with pytest.raises(ValueError, match="must be a local directory"):
        to_huggingface({0: moe}, ".", "unknown://bucket/tuned")


def test_options(tmp_path):
    name = "hf_deepseek_v3.npz"
    headless = {k.removeprefix("model."): v for k, v in load_tensors(name).items()}
    directory = save_checkpoint(tmp_path / "model", name, headless)
    moe = from_huggingface(directory, param_dtype=jnp.bfloat16, dtype=jnp.float16, capacity=3)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(nnx.state(moe, nnx.Param))} == {"bfloat16"}
    assert moe.router.balancing_bias.dtype == jnp.float32 and moe.capacity == 3
    assert jax.eval_shape(moe, jnp.ones((2, 16)))[0].dtype == jnp.float16


def test_jitter_is_disabled_after_loading(tmp_path):
    moe = from_huggingface(save_checkpoint(tmp_path / "model", MIXTRAL, router_jitter_noise=0.1))
    assert moe.router.noise.jitter == 0.1 and moe.router.noise.deterministic


@pytest.mark.parametrize(
    ("tensors", "config", "layer", "message"),
    [
        ({"experts.2.w3.weight": None}, {}, 0, r"lacks the tensor \S*experts.2.w3.weight"),
        ({"gate.weight": None}, {}, 0, r"lacks the tensor \S*gate.weight"),
        (
            {"experts.1.w2.weight": np.ones((12, 16), "f4")},
            {},
            0,
            r"1.w2.weight has shape \(12, 16",
        ),
        ({"experts.0.w1.weight": np.ones((12, 16), "i1")}, {}, 0, "w1.weight has dtype I8"),
        (
            {"experts.4.w1.weight": np.ones((12, 16), "f4")},
            {},
            0,
            "experts.4.w1.weight, which the block",
        ),
        ({}, {"quantization_config": {"quant_method": "gptq"}}, 0, 'quant_method="gptq"'),
        ({}, {"model_type": "llama"}, 0, "Unknown model_type 'llama'.*mixtral"),
        ({}, {"model_type": "qwen3_moe"}, 0, "config.json lacks a value for moe_intermediate_size"),
        ({}, {"hidden_act": "mish"}, 0, 'config.json has hidden_act="mish"'),
        ({}, {}, 7, r"Layer 7 .* MoE layers are \[0\]"),
        ({}, {}, -1, "layer"),
    ],
)
def test_bad_checkpoint(tensors, config, layer, message, tmp_path):
    tensors = load_tensors(MIXTRAL) | {BLOCK_PREFIX + key: value for key, value in tensors.items()}
    tensors = {key: value for key, value in tensors.items() if value is not None}
    with pytest.raises(ValueError, match=message):
        from_huggingface(save_checkpoint(tmp_path / "model", MIXTRAL, tensors, **config), layer)


def test_dense_layer(tmp_path):
    name = "hf_switch.npz"
    tensors = load_tensors(name) | {
        "encoder.block.0.layer.1.mlp.wi.weight": np.ones((12, 16), "f4")
    }
    with pytest.raises(ValueError, match=r"Layer 0 .* it is dense. Its MoE layers are \[1\]"):
        from_huggingface(save_checkpoint(tmp_path / "model", name, tensors))


def test_bad_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a directory"):
        from_huggingface(str(tmp_path / "model"))
    weights = save_checkpoint(tmp_path / "model", MIXTRAL) / WEIGHTS_FILE
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"model\.safetensors is corrupt"):
        from_huggingface(weights.parent)
    weights.unlink()
    with pytest.raises(FileNotFoundError, match="save_pretrained"):
        from_huggingface(weights.parent)


def test_writing_refuses_an_incompatible_layer_or_destination(tmp_path):
    directory = save_checkpoint(tmp_path / "model", MIXTRAL)
    moe = from_huggingface(directory)
    with pytest.raises(FileExistsError, match="not empty"):
        to_huggingface({0: moe}, directory, directory)
    shared = jmoe.MoE(moe.router, moe.experts, shared=nnx.Linear(16, 16, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match=r"shared\.bias"):
        to_huggingface({0: shared}, directory, tmp_path / "copy")
    moe.router.top_k = 3
    with pytest.raises(ValueError, match=r"router\.top_k = 3, but the checkpoint has 2"):
        to_huggingface({0: moe}, directory, tmp_path / "copy")
    assert list(tmp_path.iterdir()) == [directory]


@pytest.mark.parametrize("destination", [".", "../link", "../dangling", "../new/copy"])
def test_the_copy_is_complete_and_independent(destination, tmp_path, monkeypatch):
    blobs, source = save_checkpoint(tmp_path / "blobs", MIXTRAL, files=3), tmp_path / "snapshot"
    (blobs / "additional_chat_templates").mkdir()
    for name in ["NOTICE", "vocab.tiktoken", "additional_chat_templates/tools.jinja"]:
        (blobs / name).write_text(name)
    source.mkdir()
    for blob in blobs.iterdir():  # As in the Hub's cache.
        (source / blob.name).symlink_to(blob)
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "empty")
    (tmp_path / "dangling").symlink_to(tmp_path / "absent")
    monkeypatch.chdir(tmp_path / "empty")
    before, moe = read_all_tensors(blobs), from_huggingface(source)
    moe.experts.up.kernel[...] *= 2
    to_huggingface({0: moe}, source, destination)

    def get_modes(directory):
        return {path.relative_to(directory): path.lstat().st_mode for path in directory.rglob("*")}

    copied = get_modes(Path(destination))
    assert copied.keys() == get_modes(blobs).keys()
    assert len({mode for path, mode in copied.items() if path.suffix}) == 1
    assert_same_weights(from_huggingface(destination), moe)
    jax.tree.map(assert_same_bits, read_all_tensors(blobs), before)


def test_other_tensors_of_any_dtype_are_copied_bit_for_bit(tmp_path):
    head = {"lm_head.weight": np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn)}
    tensors = load_tensors(MIXTRAL)
    source = save_checkpoint(tmp_path / "source", MIXTRAL, tensors | head)
    zeros = save_checkpoint(
        tmp_path / "zeros", MIXTRAL, jax.tree.map(np.zeros_like, tensors) | head
    )
    to_huggingface({0: from_huggingface(source)}, zeros, tmp_path / "copy")
    assert (tmp_path / "copy" / WEIGHTS_FILE).read_bytes() == (source / WEIGHTS_FILE).read_bytes()


@pytest.mark.parametrize("exists", [False, True])
def test_writing_refuses_to_overflow(exists, tmp_path):
    directory, copy = (
        save_checkpoint(tmp_path / "model", MIXTRAL, load_tensors(MIXTRAL, "f2")),
        tmp_path / "copy",
    )
    moe = from_huggingface(directory, param_dtype=jnp.float32)
    moe.experts.up.kernel[2, 0, 0] = 1e5
    if exists:
        copy.mkdir()
    before = set(tmp_path.rglob("*"))
    with pytest.raises(ValueError, match=r"experts\.2\.w3\.weight overflow its dtype, float16"):
        to_huggingface({0: moe}, directory, copy)
    assert set(tmp_path.rglob("*")) == before


def test_writing_refuses_other_shared_experts(tmp_path):
    moe = from_huggingface(directory := save_checkpoint(tmp_path / "qwen", "hf_qwen2_moe.npz"))
    moe.shared.activation = jax.nn.relu
    with pytest.raises(ValueError, match=r"shared\.activation"):
        to_huggingface({0: moe}, directory, tmp_path / "copy")
    moe = from_huggingface(directory := save_checkpoint(tmp_path / "mixtral", MIXTRAL))
    with pytest.raises(ValueError, match="shared = function"):
        to_huggingface(
            {0: jmoe.MoE(moe.router, moe.experts, shared=lambda x: x)}, directory, directory
        )


def test_config_may_name_the_weights(tmp_path):
    directory = save_checkpoint(tmp_path / "model", MIXTRAL, transformers_weights="ema.safetensors")
    tensors = {key: -value for key, value in load_tensors(MIXTRAL).items()}
    save_file(tensors, directory / "ema.safetensors")
    expected = from_huggingface(save_checkpoint(tmp_path / "plain", MIXTRAL, tensors))
    assert_same_weights(from_huggingface(directory), expected)


def test_variants_of_deepseek(tmp_path):
    name = "hf_deepseek_v3.npz"
    routed = {key: value for key, value in load_tensors(name).items() if "shared" not in key}
    directory = save_checkpoint(
        tmp_path / "model", name, routed, n_shared_experts=None, topk_method="noaux_tc"
    )
    assert from_huggingface(directory).shared is None
    for field, value in {"scoring_func": "softmax", "topk_method": "greedy"}.items():
        with pytest.raises(ValueError, match=f'{field}="{value}"'):
            from_huggingface(save_checkpoint(tmp_path / field, name, **{field: value}))


def test_import_needs_no_extra(tmp_path):
    script = (
        "import sys; sys.modules.update(safetensors=None, huggingface_hub=None, matplotlib=None)\n"
        "import jmoe; jmoe.interop.from_huggingface(sys.argv[1])"
    )
    command = [sys.executable, "-c", script, save_checkpoint(tmp_path / "model", MIXTRAL)]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=REFERENCE_DIRECTORY.parents[1]
    )
    assert 'needs safetensors. Install jmoe with the "hf" extra' in result.stderr
