"""The compiled programs of training: initialization, and one AdamW step."""

import jax
import optax
from flax import nnx

import jmoe
from jmoe.train.config import Config
from jmoe.train.data import Batch
from jmoe.train.model import MODEL_SETTINGS, Transformer

Metrics = dict[str, jax.Array]


def make_optimizer() -> optax.GradientTransformationExtraArgs:
    """AdamW on clipped gradients. Its `update` takes the `learning_rate`."""

    def make_chain(learning_rate: float) -> optax.GradientTransformation:
        # As a schedule, the rate has the step counter that checkpoints store.
        adamw = optax.adamw(lambda _: learning_rate, b2=0.95, weight_decay=0.1, mask=_mask_matrices)
        return optax.chain(optax.clip_by_global_norm(1.0), adamw)

    return optax.GradientTransformationExtraArgs(
        make_chain(0.0).init,
        lambda *arguments, learning_rate: make_chain(learning_rate).update(*arguments),
    )


def _mask_matrices(parameters: optax.Params) -> optax.Params:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, parameters)


def initialize_state(config: Config) -> tuple[Transformer, nnx.Optimizer]:
    """Builds the model and its optimizer, in one program that depends on no other setting."""
    return _initialize_state(Config(**{name: getattr(config, name) for name in MODEL_SETTINGS}))


@nnx.jit(static_argnames="config")
def _initialize_state(config: Config) -> tuple[Transformer, nnx.Optimizer]:
    model = Transformer(config, nnx.Rngs(config.seed))
    optimizer = nnx.Optimizer(model, make_optimizer(), wrt=nnx.Param)
    jmoe.shard_experts(model, optimizer)
    return model, optimizer


def compute_loss(
    model: Transformer, batch: Batch, balance_weight: float, z_weight: float
) -> tuple[jax.Array, Metrics]:
    """The next-byte loss plus the routers' auxiliary losses, and the metrics to log."""
    logits, stats = model(batch.inputs, batch.mask)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
    loss = losses.mean(where=batch.mask)
    balance_loss, z_loss = stats.balance_loss.mean(), stats.z_loss.mean()
    return loss + balance_weight * balance_loss + z_weight * z_loss, {
        "loss": loss,
        "balance_loss": balance_loss,
        "z_loss": z_loss,
        "dropped_fraction": stats.dropped.sum() / stats.counts.sum(),
    }


# Not `nnx.jit`, which traverses the module graph at each call and so leaves a GPU idle.
@jax.jit(static_argnames=("balance_weight", "z_weight"), donate_argnames=("model", "optimizer"))
def train_step(
    model: Transformer,
    optimizer: nnx.Optimizer,
    batch: Batch,
    learning_rate: float,
    balance_weight: float,
    z_weight: float,
) -> tuple[Transformer, nnx.Optimizer, Metrics]:
    """Returns the updated model and optimizer, and the metrics from before the update."""
    gradients, metrics = nnx.grad(compute_loss, has_aux=True)(
        model, batch, balance_weight, z_weight
    )
    optimizer.update(model, gradients, learning_rate=learning_rate)
    return model, optimizer, metrics | {"learning_rate": learning_rate}
