"""The settings of a run. Each field is a command-line option of the same name."""

import dataclasses
import math
from pathlib import Path

from jmoe.ops import Implementation


@dataclasses.dataclass(frozen=True)
class Config:
    """The data, model, optimizer and cluster settings. `jmoe-train --help` describes each field."""

    text: Path | None = None
    out: Path = Path("runs/latest")
    log_every: int = 10
    sample_bytes: int = 300
    checkpoints: str | None = None  # Not a Path, which would collapse the // of a URL.
    checkpoint_every: int = 500
    allow_changes: bool = False

    d_model: int = 64
    d_hidden: int = 128
    layers: int = 2
    heads: int = 2
    attention: str = "dense"
    experts: int = 8
    top_k: int = 2
    capacity_factor: float | None = None
    dtype: str = "float32"
    fp8: bool = False
    implementation: Implementation = None

    steps: int = 1500
    batch_size: int = 16
    seq_len: int = 64
    learning_rate: float = 1e-2
    balance_weight: float = 1e-2
    z_weight: float = 1e-3
    seed: int = 0

    mesh_data: int | None = None
    mesh_expert: int | None = None
    mesh_tensor: int = 1
    slurm: bool = False
    coordinator: str | None = None
    hosts: int | None = None
    host_index: int | None = None

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if isinstance(value, int | float) and not isinstance(value, bool):
                _check_number(name, value)
        _check_cluster(self)
        if self.seed >= 2**32:
            raise ValueError(f"--seed must be below 2**32, got {self.seed}.")
        if self.implementation == "pallas" and self.dtype == "float32":
            raise ValueError("--implementation pallas needs --dtype bfloat16 and a Hopper GPU.")
        if self.top_k > self.experts:
            raise ValueError(f"--top-k {self.top_k} must be at most --experts {self.experts}.")
        if self.d_model % (2 * self.heads):
            raise ValueError(
                f"--d-model {self.d_model} must be a multiple of twice --heads {self.heads}, "
                "since rotary embeddings need an even head dimension."
            )


def format_option(name: str) -> str:
    """Returns the command-line option for a field of `Config`."""
    return f"--{name.replace('_', '-')}"


def is_url(location: str) -> bool:
    """Whether `location` has a scheme, as `gs://bucket/run` does."""
    return "://" in location


def _check_cluster(config: Config) -> None:
    manual_options = (config.coordinator, config.hosts, config.host_index)
    if manual_options == (None, None, None):
        return
    if (
        config.slurm
        or config.coordinator is None
        or config.hosts is None
        or config.host_index is None
    ):
        raise ValueError("Pass --coordinator, --hosts and --host-index together, or else --slurm.")
    address, _, port = config.coordinator.rpartition(":")
    if not (address and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"--coordinator must be ADDRESS:PORT, got {config.coordinator}.")
    if config.host_index >= config.hosts:
        raise ValueError(f"--host-index counts from 0, so it must be below --hosts {config.hosts}.")


def _check_number(name: str, value: float) -> None:
    may_be_zero = name in ("sample_bytes", "balance_weight", "z_weight", "seed", "host_index")
    if not math.isfinite(value) or value < 0 or (value == 0 and not may_be_zero):
        expected = "0 or more" if may_be_zero else "above 0"
        raise ValueError(f"{format_option(name)} must be {expected} and finite, got {value}.")
