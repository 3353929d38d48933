"""Initializes a multi-host run, if the options request one, and builds its device mesh."""

import contextlib
import dataclasses
import os
import signal
from collections.abc import Iterator

import jax

import jmoe
from jmoe.parallel.multihost import all_gather_hosts, compute_fingerprint
from jmoe.train.config import Config, format_option
from jmoe.train.data import Corpus


def join_cluster(config: Config) -> None:
    """Connects to the other hosts. Call it before any use of a device.

    With automatic cluster detection, JAX would query cloud metadata servers.
    """
    if not config.slurm and config.coordinator is None:
        return
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    if config.slurm:
        if "SLURM_STEP_NODELIST" not in os.environ:
            raise ValueError("--slurm works only in a job step. Start jmoe-train with srun.")
        jax.distributed.initialize(cluster_detection_method="slurm")
    else:
        # By default, listen on that address alone. JAX would listen on every interface.
        bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or config.coordinator
        jax.distributed.initialize(
            config.coordinator,
            config.hosts,
            config.host_index,
            coordinator_bind_address=bind_address,
            cluster_detection_method="deactivate",
        )
    signal.signal(signal.SIGTERM, sigterm_handler)  # JAX installs one that does not exit.


def check_hosts_agree(config: Config, corpus: Corpus) -> None:
    """Requires the same settings and text on every host. Only paths and addresses may differ."""
    settings = dataclasses.asdict(config) | {
        "text": corpus.checksum,
        "checkpoints": config.checkpoints is None,
    }
    names = [name for name in settings if name not in ("out", "coordinator", "host_index")]
    fingerprints = all_gather_hosts([compute_fingerprint(settings[name]) for name in names])
    for name, values in zip(names, fingerprints.T, strict=True):
        if len(set(values)) > 1:
            raise ValueError(
                f"The hosts differ in {format_option(name)}. Pass the same value on every host."
            )


@contextlib.contextmanager
def propagate_errors() -> Iterator[None]:
    """Raises on every host if the body raises on one, since the others would block without it."""
    has_failed = True
    try:
        yield
        has_failed = False
    finally:
        failed_hosts = all_gather_hosts([has_failed])[:, 0].nonzero()[0]
    if failed_hosts.size:
        raise ValueError(f"Host {failed_hosts[0]} refused the command. See its error message.")


def make_mesh(config: Config) -> jax.sharding.Mesh:
    """Builds the mesh that the `--mesh-*` options specify, over the devices of all hosts."""
    return jmoe.make_mesh(
        config.experts, data=config.mesh_data, expert=config.mesh_expert, tensor=config.mesh_tensor
    )


def is_first_host() -> bool:
    """Whether this is host 0, which alone prints and writes results."""
    return jax.process_index() == 0
