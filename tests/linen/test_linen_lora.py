"""`LoRAExperts` in Linen."""

import jax
import numpy as np
import pytest
from flax import linen as nn

from jmoe import linen
from tests.modules.layers import make_tokens
from tests.oracle import assert_close

D, H, E, RANK, KEY = 8, 16, 4, 2, jax.random.key(0)
X = make_tokens(shape=(6, D))


def make_layers(base, **options):
    """The layer without adapters, and with them."""
    all_experts = base, linen.LoRAExperts(base, RANK, alpha=3)
    return [linen.MoE(linen.Router(D, E), experts, **options) for experts in all_experts]


def test_pretrained_params_load_unchanged_and_merge_with_the_adapters():
    plain, adapted = make_layers(linen.GatedMLPExperts(D, H, E, use_bias=True))
    shapes, random = jax.eval_shape(adapted.init, KEY, X), np.random.default_rng(0)
    assert shapes.keys() == {"params", "lora"}
    assert shapes["params"] == jax.eval_shape(plain.init, KEY, X)["params"]
    variables = jax.tree.map(lambda a: np.float32(random.normal(0, 0.3, a.shape)), shapes)
    merged = adapted.apply(variables, method="merge_adapters")
    adapter = variables["lora"]["experts"]["up"]
    update = merged["experts"]["up"]["kernel"] - variables["params"]["experts"]["up"]["kernel"]
    assert_close(update, 1.5 * adapter["lora_a"] @ adapter["lora_b"])
    assert_close(jax.jit(adapted.apply)(variables, X), jax.jit(plain.apply)({"params": merged}, X))
    with pytest.raises(TypeError, match="merge_adapters needs"):
        plain.apply({"params": merged}, method="merge_adapters")


@pytest.mark.parametrize("is_frozen", [False, True])
def test_adapters_have_the_axis_names_of_their_kernels(is_frozen):
    names = ("embed", "mlp") if is_frozen else ("model", "hidden")
    init = nn.with_logical_partitioning(nn.initializers.zeros, names)
    base = linen.MLPExperts(D, H, E, kernel_init=init)
    plain, adapted = make_layers(
        linen.FrozenExperts(base) if is_frozen else base, logical_axes=True
    )
    variables = jax.eval_shape(adapted.init, KEY, X)
    (model, hidden), specs = names, nn.get_partition_spec(variables.pop("lora"))["experts"]
    assert specs["up"] == {
        "lora_a": jax.P("expert", model, None),
        "lora_b": jax.P("expert", None, hidden),
    }
    assert specs["down"]["lora_a"] == jax.P("expert", hidden, None)
    assert variables == jax.eval_shape(plain.init, KEY, X)
