"""Two real processes of two devices each, against one process with one device or four."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jmoe
from jmoe.train import cli, cluster
from jmoe.train.checkpoints import Checkpoints
from jmoe.train.config import Config
from tests.modules.layers import make_normal_initializer
from tests.parallel.meshes import needs_8_devices
from tests.train.host import UNCOMMITTED_STEP, train_until_exhausted
from tests.train.runs import ONE_DEVICE, TEXT, TINY_RUN, read_metrics, read_summary

pytestmark = needs_8_devices

RUN_OPTIONS = f"{TINY_RUN} --out out --checkpoints saved --checkpoint-every 2"


def make_arguments(root, extra_options):
    return [*f"{RUN_OPTIONS} {extra_options}".split(), "--text", str(root / "text")]


def prepare_run(root, extra_options):
    return cli.prepare_run(cli.make_parser().parse_args(make_arguments(root, extra_options)))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds the runs `single_host`, on one device, and `finished` and `killed`, on two hosts."""
    root = tmp_path_factory.mktemp("hosts")
    (root / "text").write_text(TEXT)
    for run in ("single_host", "finished", "killed"):
        (root / run).mkdir()
    with socket.create_server(("127.0.0.1", 0)) as server:
        cluster_options = f"--coordinator 127.0.0.1:{server.getsockname()[1]} --hosts 2"
    environment = {name: v for name, v in os.environ.items() if "proxy" not in name.lower()}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "tests.train.host"]
    hosts = [
        subprocess.Popen(
            command + make_arguments(root, f"{cluster_options} --host-index {i}"),
            cwd=root,
            env=environment,
        )
        for i in range(2)
    ]
    try:
        with contextlib.chdir(root / "single_host"):
            cli.main(make_arguments(root, ONE_DEVICE))
        assert hosts[0].wait(timeout=400) == -signal.SIGKILL
    finally:
        for host in hosts:
            host.kill()
            host.wait()
    return root


def test_two_hosts_that_were_interrupted_train_like_one_device(root):
    np.testing.assert_allclose(
        read_metrics(root / "finished/out"), read_metrics(root / "single_host/out"), rtol=1e-4
    )
    actual, expected = read_summary(root / "finished/out"), read_summary(root / "single_host/out")
    assert actual["held_out_loss"] == pytest.approx(expected["held_out_loss"], rel=1e-4)
    assert actual["expert_loads"] == expected["expert_loads"]
    assert actual["sample"] == expected["sample"]


def test_hosts_finish_a_data_set_that_ends_unevenly(root):
    config, corpus = prepare_run(root, ONE_DEVICE)
    with jax.set_mesh(cli.make_mesh(config)):
        expected = train_until_exhausted(config, corpus.train, host=None)
    assert len(expected) == 2
    for host in range(2):
        actual = json.loads((root / f"finished/losses{host}.json").read_text())
        np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_a_run_killed_during_a_save_resumes_on_another_mesh(root, monkeypatch, capsys):
    monkeypatch.chdir(root / "killed")
    saved, uncommitted = sorted(path.name for path in Path("saved").iterdir())
    assert saved == "2" and uncommitted.startswith(f"{UNCOMMITTED_STEP}.")
    before = read_metrics("out")
    with open("out/metrics.jsonl", "a") as log:
        log.write('{"step": 9, "lo')
    cli.main(make_arguments(root, "--mesh-data 1 --mesh-expert 2 --mesh-tensor 2 --sample-bytes 0"))
    assert "2/6" in capsys.readouterr().err
    assert read_metrics("out")[:2] == before[:2]
    np.testing.assert_allclose(
        read_metrics("out"), read_metrics(root / "single_host/out"), rtol=1e-4
    )


def test_a_checkpoint_of_four_devices_restores_on_one_and_on_two(tmp_path):
    @nnx.jit
    def make_state(seed):
        rngs, init = nnx.Rngs(jax.random.key(seed)), make_normal_initializer(0)
        router = jmoe.Router(6, 4, balancing_bias=True, kernel_init=init, rngs=rngs)
        layer = jmoe.MoE(router, jmoe.MLPExperts(6, 10, 4, kernel_init=init, rngs=rngs))
        optimizer = nnx.Optimizer(layer, optax.adam(0.1), wrt=nnx.Param)
        optimizer.update(layer, nnx.state(layer, nnx.Param))
        jmoe.update_balancing_bias(layer, seed * np.array([6, 2, 0, 0]))
        jmoe.shard_experts(layer, optimizer)
        return layer, optimizer

    with jax.set_mesh(jmoe.make_mesh(data=2, expert=2)):
        saved, checkpoints = make_state(1), Checkpoints(str(tmp_path))
        checkpoints.open_writer()
        checkpoints.save(1, *saved, metadata={})
        checkpoints.close()
    for expert in (1, 2):
        mesh = jmoe.make_mesh(data=1, expert=expert)
        with jax.set_mesh(mesh):
            loaded, checkpoints = make_state(0), Checkpoints(str(tmp_path))
            assert checkpoints.latest_step == 1
            checkpoints.restore_state(*loaded)
        jax.tree.map(np.testing.assert_array_equal, nnx.state(loaded), nnx.state(saved))
        stacked = [leaf for leaf in jax.tree.leaves(nnx.state(loaded)) if leaf.ndim == 3]
        assert [len(leaf.addressable_data(0)) for leaf in stacked] == [4 // expert] * 6


@pytest.mark.parametrize("bind_address", [None, "127.0.0.1:2"])
def test_the_coordinator_binds_the_requested_address(monkeypatch, bind_address):
    calls, sigterm_handler = [], signal.getsignal(signal.SIGTERM)

    def initialize(*_, **options):
        calls.append(options)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # JAX's handler does not exit either.

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.delenv("JAX_COORDINATOR_BIND_ADDRESS", raising=False)
    if bind_address:
        monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", bind_address)
    cluster.join_cluster(Config(coordinator="127.0.0.1:1", hosts=2, host_index=0))
    assert calls[0]["coordinator_bind_address"] == (bind_address or "127.0.0.1:1")
    assert signal.getsignal(signal.SIGTERM) == sigterm_handler


def test_a_cluster_is_joined_only_when_asked_for(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    monkeypatch.delenv("SLURM_STEP_NODELIST", raising=False)
    with pytest.raises(ValueError, match="srun"):
        cluster.join_cluster(Config(slurm=True))
    monkeypatch.setenv("SLURM_STEP_NODELIST", "127.0.0.1")
    cluster.join_cluster(Config())
    assert not calls
    cluster.join_cluster(Config(slurm=True))
    assert calls == [{"cluster_detection_method": "slurm"}]
