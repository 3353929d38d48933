import dataclasses
import math
import shutil
import signal
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from jmoe.train import checkpoints, cli
from jmoe.train.config import Config
from jmoe.train.output import list_archives
from tests.train.runs import (
    TEXT,
    call_during_step,
    read_metrics,
    read_summary,
    read_tree,
    run_command,
    signal_during_step,
)

OUT = Path("runs/latest")
LARGER_MODEL = "--d-model 16 --d-hidden 24 --batch-size 6 --steps 85 --learning-rate 0.03"
SAVE = "--checkpoints saved --checkpoint-every 4"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(TEXT)
    Path("reversed").write_text(TEXT[::-1])
    Path("empty").touch()


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    """The directory of an uninterrupted run, with checkpoints at steps 4 and 6."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory := tmp_path_factory.mktemp("reference"))
        Path("text").write_text(TEXT)
        assert run_command(SAVE) == 0
    return directory


@pytest.fixture
def finished_run(reference_run, working_directory):
    shutil.copytree(reference_run, ".", dirs_exist_ok=True)


def test_a_short_run_learns_and_reports(capsys, implementation):
    options = "--log-every 40 --capacity-factor 1 --sample-bytes 20 --dtype bfloat16 --out out"
    assert run_command(f"{LARGER_MODEL} {options} --implementation {implementation}") == 0
    assert read_metrics("out", "step") == [(1,), (40,), (80,), (85,)]
    keys = "loss", "dropped_fraction", "balance_loss", "tokens_per_second"
    first, *_, last = (dict(zip(keys, v, strict=True)) for v in read_metrics("out", *keys))
    assert first["loss"] == pytest.approx(math.log(256), abs=0.1)
    assert last["loss"] < 0.5
    assert 0 < first["dropped_fraction"] < 1
    assert 0.9 < last["balance_loss"] < 2
    assert last["tokens_per_second"] > 0

    summary = read_summary("out")
    assert summary["held_out_loss"] < 0.5
    assert sum(summary["expert_loads"][0]) == pytest.approx(1)
    assert len(summary["sample"]) == 20
    output = capsys.readouterr()
    assert f"Held-out loss: {summary['held_out_loss']:.3f}" in output.out
    assert "layer 0:" in output.out
    assert summary["sample"] in output.out
    assert "85/85" in output.err


def test_attention_experts_learn(capsys):
    assert run_command(f"{LARGER_MODEL} --attention experts --sample-bytes 0") == 0
    summary = read_summary(OUT)
    assert summary["held_out_loss"] < 0.5  # The previous byte alone would allow only 0.6.
    assert len(summary["expert_loads"]) == 2
    assert "layer 0 attention:" in capsys.readouterr().out


def test_a_second_run_archives_the_first(finished_run):
    first_files = {path.name: contents for path, contents in read_tree(OUT).items()}
    assert run_command("--steps 2") == 0
    [archive] = list_archives(OUT)
    assert {path.name: contents for path, contents in read_tree(archive).items()} == first_files
    assert len(read_metrics(OUT)) == read_summary(OUT)["config"]["steps"] == 2


def test_concurrent_runs_keep_their_own_results():
    with call_during_step(3, lambda: run_command("--steps 2")):
        assert run_command() == 0
    for directory, steps in zip([OUT, *list_archives(OUT)], [2, 6], strict=True):
        assert len(read_metrics(directory)) == read_summary(directory)["config"]["steps"] == steps


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_the_run_resumes_after_another(reference_run, signal_number, capsys):
    handler = signal.getsignal(signal_number)
    with signal_during_step(3, signal_number):
        assert run_command(SAVE) == 128 + signal_number
    assert f"Stopped by {signal_number.name} after step 3. Saved." in capsys.readouterr().err
    assert signal.getsignal(signal_number) == handler
    assert not (OUT / "summary.json").exists()
    assert run_command("--text reversed") == 0
    other_metrics = read_metrics(OUT)
    assert run_command(SAVE) == 0
    assert "Resuming after step 3" in capsys.readouterr().out
    assert read_metrics(OUT) == read_metrics(reference_run / OUT)
    assert read_summary(OUT) == read_summary(reference_run / OUT)
    assert read_metrics(list_archives(OUT)[0]) == other_metrics


def test_a_signal_without_checkpoints(capsys):
    with signal_during_step(2):
        assert run_command() == 143
    assert "Pass --checkpoints" in capsys.readouterr().err
    assert len(read_metrics(OUT)) == 2


def test_a_finished_run_reports_again_in_another_directory(finished_run):
    assert run_command(f"{SAVE} --out other") == 0
    assert Path("other/metrics.jsonl").read_text() == (OUT / "metrics.jsonl").read_text()
    assert read_summary("other")["held_out_loss"] == read_summary(OUT)["held_out_loss"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--top-k 1", "has --top-k 2, not 1"),
        ("--seed 1 --steps 8 --allow-changes", "has --seed 0, not 1"),
        ("--steps 5", "is at step 6"),
        ("--text reversed", "has --text 1350 bytes with CRC-32"),
        (
            "--learning-rate 0.5 --allow-changes",
            "--learning-rate 0.01, not 0.5, and no step is left",
        ),
        ("--fp8", "--fp8 False, not True, and no step is left"),
        ("--steps 8 --seq-len 4", "has --steps 6, not 8; --seq-len 12, not 4. Pass the saved"),
        ("--steps 8 --allow-changes --out text", "text is not a writable directory"),
        (f"--steps 8 --allow-changes --batch-size {2**57}", "Out of memory"),
    ],
)
def test_a_refused_resume_changes_nothing(finished_run, capsys, options, message):
    Path("saved/8.orbax-checkpoint-tmp").mkdir()
    before = read_tree()
    assert run_command(f"{SAVE} {options}") == 2
    assert message in capsys.readouterr().err
    assert read_tree() == before


def test_allowed_changes_are_applied_and_recorded(finished_run):
    before = read_metrics(OUT)
    assert (
        run_command(f"{SAVE} --steps 60 --checkpoint-every 99 --text reversed --allow-changes") == 0
    )
    assert read_metrics(OUT)[:6] == before
    assert read_metrics(OUT)[6][1] > before[-1][1]  # The new text is unfamiliar.
    rates = np.ravel(read_metrics(OUT, "learning_rate"))
    assert rates[6] - rates[5] == pytest.approx(0.0095 / 3)  # The slope of a 3-step warm-up.
    first, second = read_summary(OUT)["segments"]
    assert {name for name in first if first[name] != second[name]} == {
        "first_step",
        "steps",
        "text",
    }
    assert (second["first_step"], second["steps"]) == (7, 60)
    assert read_summary(list_archives(OUT)[0])["config"]["steps"] == 6


@pytest.mark.parametrize("pattern", ["state/ocdbt.process_0/d/*", "settings/metadata", "**/*"])
def test_a_truncated_checkpoint_is_named(finished_run, capsys, pattern):
    expected = read_metrics(OUT)
    for path in filter(Path.is_file, Path("saved/6").glob(pattern)):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    before = read_tree()
    assert run_command(SAVE) == 2
    message = capsys.readouterr().err
    assert "saved/6 cannot be read" in message and "resume from step 4" in message
    assert read_tree() == before
    Path("saved/6").rename("corrupt")
    assert run_command(SAVE) == 0
    assert read_metrics(OUT) == expected


@pytest.mark.parametrize("state", ["killed", "archived", "finished"])
def test_a_checkpoint_without_a_history_resumes(capsys, state):
    """The archive has the output and the step 4 checkpoint of `run_command(SAVE)` at d4f328b."""
    with tarfile.open(Path(__file__).with_name("released_run.tar.xz")) as archive:
        archive.extractall(filter="data")
    expected, expected_summary = read_metrics("out"), read_summary("out")
    if state == "finished":  # Its summary has the settings.
        assert run_command(f"{SAVE} --out out --steps 8") == 2
        assert "has --steps 6, not 8" in capsys.readouterr().err
        assert run_command(f"{SAVE} --out out --text reversed") == 2
        assert "has --text 1350 bytes with CRC-32" in capsys.readouterr().err
    else:
        Path("out/summary.json").unlink()
        with open("out/metrics.jsonl", "a") as file:
            file.write('{"step": 9, "lo')
    if state == "archived":
        assert run_command("--out out --text reversed") == 0
    assert run_command(f"{SAVE} --out out") == 0
    assert "Resuming after step 4" in capsys.readouterr().out
    assert read_metrics("out")[:4] == expected[:4]
    np.testing.assert_allclose(read_metrics("out"), expected, rtol=1e-5)
    assert read_summary("out")["held_out_loss"] == pytest.approx(expected_summary["held_out_loss"])


def test_a_url_reaches_orbax_intact(monkeypatch):
    orbax, epath = mock.MagicMock(), mock.MagicMock()
    orbax.utils.checkpoint_steps.return_value = []
    epath.Path = str
    monkeypatch.setattr(checkpoints, "ocp", orbax)
    monkeypatch.setattr(checkpoints, "epath", epath)
    assert run_command("--checkpoints gs://bucket/run") == 0
    assert orbax.CheckpointManager.call_args.args == ("gs://bucket/run",)
    assert not orbax.CheckpointManagerOptions.call_args.kwargs["cleanup_tmp_directories"]
    assert read_summary(OUT)["config"]["checkpoints"] == "gs://bucket/run"
    assert not Path("gs:").exists()


def test_a_tilde_is_the_home_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert run_command("--text ~/text --out ~/run/out --checkpoints ~/run") == 0
    assert {path.name for path in Path("run").iterdir()} == {"out", "6"}
    assert not Path("~").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--steps 0", "--steps must be above 0"),
        ("--learning-rate nan", "--learning-rate must be above 0 and finite"),
        ("--capacity-factor -1", "--capacity-factor must be above 0"),
        ("--seed -1", "--seed must be 0 or more"),
        ("--seed 4294967296", "--seed must be below"),
        ("--top-k 5", "--top-k 5 must be at most --experts 4"),
        ("--heads 3", "--d-model 8 must be a multiple of twice --heads 3"),
        ("--dtype int8", "--dtype: invalid choice"),
        ("--dtype float32 --implementation pallas", "--implementation pallas needs --dtype"),
        ("--mesh-data 99", "A mesh with data=99, expert=1, tensor=1 does not fit"),
        ("--hosts 2", "Pass --coordinator, --hosts and --host-index together"),
        ("--coordinator 127.0.0.1 --hosts 2 --host-index 0", "must be ADDRESS:PORT"),
        ("--coordinator 127.0.0.1:1 --hosts 2 --host-index 2", "must be below --hosts 2"),
        ("--text missing", "No such file or directory: 'missing'"),
        ("--text empty", "empty has 0 bytes, which is too short"),
        ("--seq-len 5000", "text has 1350 bytes, which is too short"),
        ("--out text", "text is not a writable directory. Pass another --out"),
        ("--checkpoints text/run", "text is not a writable directory. Pass another --checkpoints"),
        ("--out unknown://bucket/run", "--out: expected a local path"),
        ("--checkpoints unknown://bucket/run", "or a URL that starts with gs://"),
        (f"--batch-size {2**57}", "Out of memory. Lower --batch-size"),
    ],
)
def test_a_refused_command_prints_a_message_and_changes_nothing(capsys, options, message):
    before = read_tree()
    assert run_command(f"{SAVE} {options}") == 2
    assert message in capsys.readouterr().err
    assert read_tree() == before


@pytest.mark.parametrize(("steps", "learning_rate"), [(1, 3e38), (3, 1e30)])
def test_a_diverged_run_ends_with_a_message(capsys, steps, learning_rate):
    assert run_command(f"--steps {steps} --learning-rate {learning_rate} --log-every 10") == 2
    assert f"Training diverged by step {steps}. Lower --learning-rate" in capsys.readouterr().err


def test_every_setting_has_an_option():
    usage = cli.make_parser().format_help()
    for field in dataclasses.fields(Config):
        assert f"--{field.name.replace('_', '-')} " in usage
