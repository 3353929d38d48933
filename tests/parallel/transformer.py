"""A Linen transformer with scan, remat and logical axes, whose feed-forward block is the layer."""

import jax
import jax.numpy as jnp
from flax import linen as nn

import jmoe

ACTIVATION_AXES = ("batch", "length", "activation")
VOCABULARY_SIZE, LAYER_COUNT = 32, 2


def make_initializer(*names):
    return nn.with_logical_partitioning(nn.initializers.normal(0.2), names)


class Block(nn.Module):
    d_hidden: int
    num_experts: int
    options: tuple

    @nn.compact
    def __call__(self, x, _):
        width, dtype = x.shape[-1], x.dtype
        dense = {"use_bias": False, "dtype": dtype}
        init = make_initializer("embed", None)
        qkv = nn.Dense(3 * width, kernel_init=init, **dense)(nn.RMSNorm(dtype=dtype)(x))
        qkv = nn.with_logical_constraint(qkv, ACTIVATION_AXES)
        heads = jnp.split(qkv.reshape(*x.shape[:-1], 6, -1), 3, axis=-2)
        x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
        init = make_initializer("embed", "mlp")
        y, stats = jmoe.linen.MoE(
            jmoe.linen.Router(width, self.num_experts),
            jmoe.linen.GatedMLPExperts(
                width, self.d_hidden, self.num_experts, dtype=dtype, kernel_init=init
            ),
            **dict(self.options),
            name="moe",
        )(nn.RMSNorm(dtype=dtype)(x))
        return nn.with_logical_constraint(x + y, ACTIVATION_AXES), stats.balance_loss


class Transformer(nn.Module):
    """Returns the loss of predicting each token's successor. `options` go to the layer."""

    d_model: int
    d_hidden: int
    num_experts: int
    options: tuple = ()
    dtype: jnp.dtype = jnp.float32

    @nn.compact
    def __call__(self, tokens):
        one_hot = jax.nn.one_hot(tokens, VOCABULARY_SIZE, dtype=self.dtype)
        x = nn.Dense(self.d_model, use_bias=False, dtype=self.dtype)(one_hot)
        x, balance_losses = nn.scan(
            nn.remat(Block),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=LAYER_COUNT,
            metadata_params={nn.PARTITION_NAME: "layers"},
        )(self.d_hidden, self.num_experts, self.options, name="blocks")(x, None)
        log_probabilities = nn.log_softmax(nn.Dense(VOCABULARY_SIZE)(x))
        return -(log_probabilities[:, :-1] * one_hot[:, 1:]).mean() + 0.01 * balance_losses.sum()


def get_shardings(model, tokens, mesh, rules):
    """Returns the abstract variables, and the shardings of the variables and of the tokens."""
    variables = jax.eval_shape(model.init, jax.random.key(0), tokens)
    specs = nn.get_partition_spec(variables), jax.P("batch", "length")
    return variables, nn.logical_to_mesh_sharding(specs, mesh, rules)


def make_abstract_arguments(arguments, shardings):
    """Gives each array in `arguments` the sharding at its prefix in `shardings`."""

    def attach(sharding, subtree):
        def convert(leaf):
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map(convert, subtree)

    return jax.tree.map(attach, shardings, arguments)
