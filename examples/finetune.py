"""Fine-tunes the experts with LoRA on a text file, and writes a PEFT adapter.

The last batch of the text is held out. Ctrl-C stops the training and writes the adapter.
"""

import contextlib
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from tqdm import trange

import command_line
import jmoe
from decoder import Decoder, load_config, load_decoder


@jax.jit
def compute_loss(model: Decoder, batch: jax.Array) -> jax.Array:
    """Returns the mean cross-entropy of `batch [B, T + 1]`."""
    return model.compute_losses(batch).mean()


def train_adapters(
    model: Decoder,
    sequences: np.ndarray,
    steps: int,
    batch_size: int,
    learning_rate: float,
    seed: int,
) -> int:
    """Updates the `nnx.LoRAParam`s of `model`, and returns the number of completed steps."""
    graphdef, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)  # type: ignore[misc]
    schedule = optax.cosine_decay_schedule(learning_rate, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    @jax.jit
    def train_step(
        adapters: nnx.State, optimizer_state: optax.OptState, frozen: nnx.State, batch: jax.Array
    ) -> tuple[nnx.State, optax.OptState, jax.Array, jax.Array]:
        loss, gradients = jax.value_and_grad(
            lambda adapters: compute_loss(nnx.merge(graphdef, adapters, frozen), batch)
        )(adapters)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        adapters = optax.apply_updates(adapters, updates)
        return adapters, optimizer_state, loss, optax.tree.norm(gradients)

    optimizer_state, random = optimizer.init(adapters), np.random.default_rng(seed)
    step_count = 0
    with contextlib.suppress(KeyboardInterrupt), trange(steps, desc="Training") as progress:
        for step in progress:
            batch = sequences[random.choice(len(sequences), batch_size, replace=False)]
            adapters, optimizer_state, loss, norm = train_step(
                adapters, optimizer_state, frozen, batch
            )
            step_count += 1
            if not (math.isfinite(loss) and math.isfinite(norm)):
                raise FloatingPointError(
                    f"Step {step} has loss {loss} and gradient norm {norm}. Lower --learning-rate."
                )
            progress.set_postfix(loss=f"{loss:.3f}")
    nnx.update(model, adapters)
    return step_count


def check_output_directory(directory: Path) -> None:
    """Raises now, and not after the training, if the adapter cannot be written to `directory`."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise FileExistsError(f"{directory} exists and is not empty. Pass a new directory.")
    directory = directory.resolve()
    ancestor = next(path for path in [directory, *directory.parents] if path.exists())
    tempfile.TemporaryFile(dir=ancestor).close()


def main(argv: Sequence[str] | None = None) -> None:
    parser = command_line.make_parser(__doc__)
    add, parse_count = parser.add_argument, command_line.parse_count
    add("text", type=Path, help="a UTF-8 file")
    add("output_directory", type=Path, help="a new or empty directory for the adapter")
    add("--format", choices=command_line.FORMATS, help="quantize the frozen experts, as in QLoRA")
    add("--rank", type=parse_count, default=16, help="of each adapter")
    add("--steps", type=parse_count, default=100, help="of Adam")
    add("--batch-size", type=parse_count, default=4, help="in sequences")
    add("--sequence-length", type=parse_count, default=512, help="in tokens")
    add("--learning-rate", type=command_line.parse_nonnegative, default=5e-4, help="at step 0")
    add("--seed", type=int, default=0, help="for the adapters and the batches")
    options = parser.parse_args(argv)

    with command_line.report_errors(parser):
        check_output_directory(options.output_directory.expanduser())
        load_config(options.model)  # Rejects an unsupported model first.
        batch_size = options.batch_size
        sequences = command_line.load_sequences(
            options.model, options.text, options.sequence_length, min_count=2 * batch_size
        )
        sequences, held_out = sequences[:-batch_size], sequences[-batch_size:]
        model = load_decoder(options.model, options.dtype, options.format)
        rngs = nnx.Rngs(options.seed)
        for block in model.layers:
            assert isinstance(block.moe.experts, jmoe.GatedMLPExperts | jmoe.FrozenExperts)
            block.moe.experts = jmoe.LoRAExperts(block.moe.experts, options.rank, rngs=rngs)

        print(f"Held-out loss before training: {compute_loss(model, held_out):.6f}", flush=True)
        step_count = train_adapters(
            model, sequences, options.steps, batch_size, options.learning_rate, options.seed
        )
        jmoe.interop.to_peft(model.get_moe_layers(), options.model, options.output_directory)
        print(f"Wrote the adapter to {options.output_directory}", flush=True)
        print(f"Held-out loss after {step_count} steps: {compute_loss(model, held_out):.6f}")


if __name__ == "__main__":
    main()
