"""Saves a run with Orbax, and restores it onto whatever mesh it continues on."""

import os
from typing import Any

import orbax.checkpoint as ocp
from etils import epath
from flax import nnx

from jmoe.parallel.multihost import all_gather_hosts
from jmoe.train.config import is_url

URL_PREFIXES = ("gs://", "s3://")  # Those that both `epath` and TensorStore implement.


class Checkpoints:
    """The checkpoints of one run. Every host must make the same calls.

    Nothing is written before `open_writer`, so a refused command leaves the directory unchanged.

    Args:
        location: a local directory, or a URL such as `gs://bucket/run`.
    """

    def __init__(self, location: str):
        self._directory = epath.Path(location if is_url(location) else os.path.realpath(location))
        self._writer: ocp.CheckpointManager | None = None
        self._steps = sorted(ocp.utils.checkpoint_steps(self._directory))
        self.latest_step = max(self._steps, default=0)
        if len(set(all_gather_hosts([self.latest_step]).flat)) > 1:
            raise ValueError(
                f"The hosts see different checkpoints in {location}. "
                "Put --checkpoints on a file system that they all share."
            )

    def read_metadata(self) -> dict[str, Any]:
        """Returns the `metadata` that was saved at `latest_step`."""
        return self._restore_item("settings", ocp.args.JsonRestore())

    def restore_state(self, model: nnx.Module, optimizer: nnx.Optimizer) -> None:
        """Loads the arrays of `latest_step` in place, keeping the shardings."""
        state = self._restore_item("state", ocp.args.StandardRestore(_get_state(model, optimizer)))
        nnx.update(model, state["model"])
        nnx.update(optimizer, state["optimizer"])

    def open_writer(self) -> None:
        """Creates the directory, and if it is local, deletes any uncommitted checkpoint in it."""
        # In a bucket, Orbax's cleanup would delete every subdirectory without a commit marker.
        is_local = not is_url(str(self._directory))
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=is_local)
        self._writer = ocp.CheckpointManager(self._directory, options=options)

    def save(
        self, step: int, model: nnx.Module, optimizer: nnx.Optimizer, metadata: dict[str, Any]
    ) -> None:
        """Starts an asynchronous save, which is committed once every host has finished it."""
        assert self._writer is not None, "Call open_writer first."
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(_get_state(model, optimizer)),
            settings=ocp.args.JsonSave(metadata),
        )
        self._writer.save(step, args=items)

    def close(self) -> None:
        """Waits for the last save."""
        if self._writer is not None:
            self._writer.close()

    def _restore_item(self, name: str, arguments: ocp.args.CheckpointArgs) -> Any:
        path = self._directory / str(self.latest_step)
        try:
            with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
                return checkpointer.restore(path, ocp.args.Composite(**{name: arguments}))[name]
        except Exception as error:  # TensorStore raises a plain Exception for a truncated file.
            if is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            fix = "There is no earlier one, so pass another --checkpoints to start a new run."
            if len(self._steps) > 1:
                fix = (
                    f"If it is corrupt, move it out of {self._directory} and repeat the command "
                    f"to resume from step {self._steps[-2]}."
                )
            raise ValueError(f"The checkpoint {path} cannot be read ({cause}). {fix}") from error


def is_out_of_memory(error: Exception) -> bool:
    """Whether `error` is a failed allocation, on the host or on a device."""
    return isinstance(error, MemoryError) or "out of memory" in str(error).lower()


def _get_state(model: nnx.Module, optimizer: nnx.Optimizer) -> dict[str, nnx.State]:
    return {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
