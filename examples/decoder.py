"""A Flax NNX decoder with a KV cache, for Granite-MoE, Qwen3-MoE and OLMoE checkpoints.

jmoe loads and runs the MoE layers. The other modules have the names that the checkpoints give them.
B is the batch size, T the number of tokens, and S the length of the KV cache.
"""

import dataclasses
import functools
import json
import re
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import optax
import safetensors
import transformers
from flax import nnx
from jax.typing import DTypeLike
from tqdm import tqdm

import jmoe

MODEL_TYPES = ("granitemoe", "qwen3_moe", "olmoe")
UNSUPPORTED_OPTIONS = ("attention_bias", "clip_qkv", "sliding_window")


@dataclasses.dataclass(frozen=True)
class Config:
    """The sizes and constants outside the MoE layers, under transformers' names."""

    model_type: str
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rope_theta: float
    rms_norm_eps: float
    tie_word_embeddings: bool
    # Only Granite sets these four.
    attention_multiplier: float | None = None  # None is 1 / sqrt(head_dim).
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0


class KVCache(NamedTuple):
    """One layer's keys and values, each `[B, S, num_key_value_heads, head_dim]`."""

    keys: jax.Array
    values: jax.Array


class Output(NamedTuple):
    """The final hidden states `[B, T, hidden_size]`, and three tuples with an entry per layer."""

    hidden_states: jax.Array
    caches: tuple[KVCache | None, ...]
    stats: tuple[jmoe.MoEStats, ...]
    choices: tuple[jmoe.Choices, ...]


def apply_rope(x: jax.Array, positions: jax.Array, theta: float) -> jax.Array:
    """Applies rotary position embeddings to `x [B, T, heads, head_dim]`, in float32."""
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    angles = positions[:, None, None] * theta ** -(jnp.arange(first.shape[-1]) / first.shape[-1])
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(x.dtype)


class Attention(nnx.Module):
    """Causal grouped-query attention."""

    def __init__(self, config: Config, dtype: DTypeLike, rngs: nnx.Rngs):
        self.config = config
        q_width = config.num_attention_heads * config.head_dim
        kv_width = config.num_key_value_heads * config.head_dim
        make_linear = functools.partial(nnx.Linear, use_bias=False, dtype=dtype, rngs=rngs)
        self.q_proj = make_linear(config.hidden_size, q_width)
        self.k_proj = make_linear(config.hidden_size, kv_width)
        self.v_proj = make_linear(config.hidden_size, kv_width)
        self.o_proj = make_linear(q_width, config.hidden_size)
        if config.model_type != "granitemoe":
            # Qwen3 normalizes each head, and OLMoE all heads together.
            widths = (q_width, kv_width) if config.model_type == "olmoe" else (config.head_dim,) * 2
            self.q_norm, self.k_norm = (
                nnx.RMSNorm(width, epsilon=config.rms_norm_eps, dtype=dtype, rngs=rngs)
                for width in widths
            )

    def __call__(
        self, x: jax.Array, cache: KVCache | None, offset: int | jax.Array
    ) -> tuple[jax.Array, KVCache | None]:
        config, token_shape = self.config, x.shape[:2]
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        if config.model_type != "granitemoe":
            q = self.q_norm(q.reshape(*token_shape, -1, self.q_norm.num_features))
            k = self.k_norm(k.reshape(*token_shape, -1, self.k_norm.num_features))
        q, k, v = (array.reshape(*token_shape, -1, config.head_dim) for array in (q, k, v))
        positions = offset + jnp.arange(x.shape[1])
        q, k = (apply_rope(array, positions, config.rope_theta) for array in (q, k))

        key_positions = positions
        if cache is not None:
            k = jax.lax.dynamic_update_slice_in_dim(cache.keys, k, offset, axis=1)
            v = jax.lax.dynamic_update_slice_in_dim(cache.values, v, offset, axis=1)
            cache, key_positions = KVCache(k, v), jnp.arange(k.shape[1])
        mask = key_positions <= positions[:, None]
        y = jax.nn.dot_product_attention(q, k, v, mask=mask, scale=config.attention_multiplier)
        return self.o_proj(y.reshape(*token_shape, -1)), cache


class Block(nnx.Module):
    """A pre-norm transformer block. `load_decoder` assigns its `moe`."""

    moe: jmoe.MoE

    def __init__(self, config: Config, dtype: DTypeLike, rngs: nnx.Rngs):
        self.residual_multiplier = config.residual_multiplier
        self.self_attn = Attention(config, dtype, rngs)
        self.input_layernorm, self.post_attention_layernorm = (
            nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, dtype=dtype, rngs=rngs)
            for _ in range(2)
        )

    @jax.jit  # All blocks share one trace.
    @jax.checkpoint  # The backward pass recomputes the block, so only its input is stored.
    def __call__(
        self, x: jax.Array, cache: KVCache | None, offset: int | jax.Array
    ) -> tuple[jax.Array, KVCache | None, jmoe.MoEStats, jmoe.Choices]:
        y, cache = self.self_attn(self.input_layernorm(x), cache, offset)
        x = x + self.residual_multiplier * y
        y, stats, choices = self.moe(self.post_attention_layernorm(x), return_choices=True)
        return x + self.residual_multiplier * y, cache, stats, choices


class Decoder(nnx.Module):
    """A causal language model that computes in `dtype`. Build it with `load_decoder`."""

    def __init__(self, config: Config, dtype: DTypeLike, rngs: nnx.Rngs):
        self.config, self.dtype = config, dtype
        make_embedding = functools.partial(
            nnx.Embed, config.vocab_size, config.hidden_size, dtype=dtype, rngs=rngs
        )
        self.embed_tokens = make_embedding()
        # Not a scan: slicing stacked weights for a GPU kernel would copy all experts in each step.
        self.layers = nnx.List(Block(config, dtype, rngs) for _ in range(config.num_hidden_layers))
        self.norm = nnx.RMSNorm(
            config.hidden_size, epsilon=config.rms_norm_eps, dtype=dtype, rngs=rngs
        )
        self.lm_head = None if config.tie_word_embeddings else make_embedding()

    def __call__(
        self,
        token_ids: jax.Array,
        caches: tuple[KVCache | None, ...] | None = None,
        offset: int | jax.Array = 0,
    ) -> Output:
        """Runs `token_ids [B, T]`. `caches` holds `offset` tokens, and S >= offset + T."""
        self._check_length(token_ids.shape[1])
        x = self.embed_tokens(token_ids) * self.config.embedding_multiplier
        layer_outputs = []
        for block, cache in zip(self.layers, caches or [None] * len(self.layers), strict=True):
            x, *outputs = block(x, cache, offset)
            layer_outputs.append(outputs)
        return Output(self.norm(x), *zip(*layer_outputs, strict=True))

    def init_caches(self, batch_size: int, max_length: int) -> tuple[KVCache, ...]:
        """Returns an empty KV cache for each layer."""
        self._check_length(max_length)
        shape = (batch_size, max_length, self.config.num_key_value_heads, self.config.head_dim)
        return tuple(
            KVCache(jnp.zeros(shape, self.dtype), jnp.zeros(shape, self.dtype)) for _ in self.layers
        )

    def compute_logits(self, hidden_states: jax.Array) -> jax.Array:
        """Maps `[..., hidden_size]` to float32 `[..., vocab_size]`."""
        head = (self.lm_head or self.embed_tokens).embedding[...].astype(self.dtype)
        logits = jnp.matmul(hidden_states, head.T, preferred_element_type=jnp.float32)
        return logits / self.config.logits_scaling

    def compute_losses(self, token_ids: jax.Array) -> jax.Array:
        """Returns the cross-entropy `[B, T]` of each token of `[B, T + 1]` after the first."""
        logits = self.compute_logits(self(token_ids[:, :-1]).hidden_states)
        return optax.softmax_cross_entropy_with_integer_labels(logits, token_ids[:, 1:])

    def get_moe_layers(self) -> dict[int, jmoe.MoE]:
        """Returns the MoE layers by index, as the functions of `jmoe.interop` take them."""
        return {index: block.moe for index, block in enumerate(self.layers)}

    def _check_length(self, token_count: int) -> None:
        if token_count > (limit := self.config.max_position_embeddings):
            raise ValueError(
                f"A sequence of {token_count} tokens exceeds max_position_embeddings={limit}."
            )


def load_config(source: str) -> Config:
    """Reads a checkpoint's `config.json`, and rejects a model that `Decoder` does not compute."""
    if not (Path(source).is_dir() or re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)):
        raise FileNotFoundError(f"{source} is neither a directory nor a Hub name, OWNER/MODEL.")
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    if config.model_type not in MODEL_TYPES:
        raise ValueError(
            f"{source} has model_type={config.model_type!r}, but the decoder supports only "
            f"{', '.join(MODEL_TYPES)}."
        )
    values = config.to_dict() | config.rope_parameters
    if values["rope_type"] != "default":
        raise ValueError(
            f"{source} has rope_type={values['rope_type']!r}, but the decoder has no RoPE scaling."
        )
    for name in UNSUPPORTED_OPTIONS:
        if values.get(name):
            raise ValueError(f"{source} has {name}={values[name]}, which the decoder lacks.")
    values.setdefault("head_dim", config.hidden_size // config.num_attention_heads)
    return Config(
        **{f.name: values[f.name] for f in dataclasses.fields(Config) if f.name in values}
    )


def load_decoder(
    source: str, dtype: DTypeLike = jnp.bfloat16, format: str | None = None
) -> Decoder:
    """Loads a checkpoint. The weights keep its dtype.

    Args:
        source: a directory, or a name on the Hugging Face Hub.
        dtype: of the computation. jmoe's GPU kernels need bfloat16 or float16.
        format: a format of `jmoe.FrozenExperts`, to quantize each layer's experts as it is loaded.
    """
    config, directory = load_config(source), Path(source)
    if not directory.is_dir():
        patterns = ["*.json", "model*.safetensors"]
        directory = Path(huggingface_hub.snapshot_download(source, allow_patterns=patterns))
    model = nnx.eval_shape(lambda: Decoder(config, dtype, nnx.Rngs(0)))
    _load_dense_weights(model, directory)
    for index, block in enumerate(tqdm(model.layers, "Loading", unit="layer", leave=False)):
        block.moe = jmoe.interop.from_huggingface(directory, index, dtype=dtype)
        if format is not None:
            if isinstance(block.moe.experts, jmoe.FrozenExperts):
                raise ValueError(f"{source} is already quantized. Omit format={format!r}.")
            block.moe.experts = jmoe.FrozenExperts(block.moe.experts, format=format)
    return model


def _load_dense_weights(model: Decoder, directory: Path) -> None:
    """Assigns every variable of `model`, which has no MoE layers yet."""
    file_names = {"model.safetensors"}
    if (index_path := directory / "model.safetensors.index.json").exists():
        file_names = set(json.loads(index_path.read_bytes())["weight_map"].values())
    files = [safetensors.safe_open(directory / name, "numpy") for name in file_names]
    files_by_key = {key: file for file in files for key in file.keys()}  # noqa: SIM118

    for (*path, kind), variable in nnx.to_flat_state(nnx.state(model)):
        module_name = ".".join(map(str, path))
        key = "lm_head.weight" if module_name == "lm_head" else f"model.{module_name}.weight"
        if key not in files_by_key:
            raise ValueError(f"{directory} lacks the tensor {key}.")
        tensor = files_by_key[key].get_slice(key)
        shape = variable.shape[::-1] if kind == "kernel" else variable.shape  # [outputs, inputs]
        if tensor.get_dtype() not in ("F32", "BF16", "F16") or tuple(tensor.get_shape()) != shape:
            raise ValueError(
                f"{key} is {tensor.get_dtype()} {tensor.get_shape()}, but the decoder needs "
                f"unquantized weights of shape {list(shape)}."
            )
        array = jnp.asarray(files_by_key[key].get_tensor(key))
        variable.set_value(array.T if kind == "kernel" else array)
