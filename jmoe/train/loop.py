"""The training loop."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable

import jax
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

from jmoe.train.checkpoints import Checkpoints
from jmoe.train.cluster import is_first_host
from jmoe.train.config import Config
from jmoe.train.data import Corpus, load_batch
from jmoe.train.history import History, resume_history, start_history
from jmoe.train.legacy import recover_history
from jmoe.train.model import Transformer
from jmoe.train.output import OutputFiles
from jmoe.train.schedule import compute_learning_rate
from jmoe.train.signals import Interrupted
from jmoe.train.step import Metrics, initialize_state, train_step


@dataclasses.dataclass
class TrainState:
    """The contents of a checkpoint, after `step` optimizer steps."""

    step: int
    model: Transformer
    optimizer: nnx.Optimizer
    history: History


def load_state(config: Config, corpus: Corpus, checkpoints: Checkpoints | None) -> TrainState:
    """Restores the latest checkpoint, or else initializes a new run. It writes no file."""
    if checkpoints is None or checkpoints.latest_step == 0:
        return TrainState(0, *initialize_state(config), start_history(config, corpus))
    step, metadata = checkpoints.latest_step, checkpoints.read_metadata()
    if "segments" not in metadata:
        metadata |= recover_history(step, config)
    history = resume_history(metadata, step, config, corpus)
    model, optimizer = initialize_state(config)
    checkpoints.restore_state(model, optimizer)
    return TrainState(step, model, optimizer, history)


def train_model(
    state: TrainState,
    text: np.ndarray,
    config: Config,
    checkpoints: Checkpoints | None,
    output: OutputFiles,
    poll_signal: Callable[[], int],
) -> None:
    """Advances `state` to `config.steps` on uint8 `text`, or saves it and raises `Interrupted`."""
    first_step = state.step + 1
    if first_step > config.steps:
        output.open(state.history.metrics)
    logged_step, logged_time = state.step, time.perf_counter()
    with tqdm(
        total=config.steps,
        initial=state.step,
        desc="train",
        unit="step",
        disable=not is_first_host(),
    ) as progress_bar:
        for step in range(first_step, config.steps + 1):
            metrics = _advance_state(state, text, config)
            if step == first_step:  # An option that fails to compile or allocate changes no file.
                jax.block_until_ready(metrics)
                if checkpoints is not None:
                    checkpoints.open_writer()
                output.open(state.history.metrics)
            progress_bar.update()

            if step in (1, config.steps) or step % config.log_every == 0:
                line = {"step": step} | {name: float(value) for name, value in metrics.items()}
                check_finite(line.values(), step)
                token_count = (step - logged_step) * config.batch_size * config.seq_len
                line["tokens_per_second"] = token_count / (time.perf_counter() - logged_time)
                logged_step, logged_time = step, time.perf_counter()
                state.history.metrics.append(line)
                output.write_metrics(line)
                progress_bar.set_postfix(loss=f"{line['loss']:.3f}", refresh=False)

            signal_number = poll_signal()
            is_scheduled = step == config.steps or step % config.checkpoint_every == 0
            if checkpoints is not None and (is_scheduled or signal_number):
                # A diverged model must not evict the last finite checkpoint.
                check_finite([float(_compute_parameter_norm(state.model))], step)
                metadata = state.history.to_metadata(config)
                checkpoints.save(step, state.model, state.optimizer, metadata)
            if signal_number and step < config.steps:
                raise Interrupted(signal_number, step)


def _advance_state(state: TrainState, text: np.ndarray, config: Config) -> Metrics:
    state.step += 1
    state.model, state.optimizer, metrics = train_step(
        state.model,
        state.optimizer,
        load_batch(text, config, state.step),
        compute_learning_rate(state.history.segments, state.step),
        config.balance_weight,
        config.z_weight,
    )
    return metrics


@nnx.jit
def _compute_parameter_norm(model: Transformer) -> jax.Array:
    return optax.tree.norm(nnx.state(model, nnx.Param))


def check_finite(values: Iterable[float], step: int) -> None:
    """Stops a run that has diverged."""
    if not all(map(math.isfinite, values)):
        raise FloatingPointError(f"Training diverged by step {step}. Lower --learning-rate.")
