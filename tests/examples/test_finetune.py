"""The example's fine-tuning and perplexity commands."""

import re

import numpy as np
import pytest

import command_line
import finetune
import generate
import jmoe
import perplexity
from decoder import load_decoder
from tests.examples import checkpoints
from tests.examples.checkpoints import ALPHABET, TEXT

OPTIONS = ["--batch-size=2", "--sequence-length=8", "--rank=2", "--dtype=float32"]


@pytest.fixture
def checkpoint(tmp_path):
    """One layer halves the compilation time."""
    return str(checkpoints.copy_checkpoint("granitemoe", tmp_path, num_hidden_layers=1))


@pytest.fixture
def text_path(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT * 2)
    return tmp_path / "text.txt"


def test_an_interrupted_run_writes_the_adapter_that_it_evaluates(
    checkpoint, text_path, tmp_path, capsys, monkeypatch
):
    def interrupt_step_ten(progress, loss):
        if len(losses) == 9:
            raise KeyboardInterrupt
        losses.append(loss)

    losses, output_directory = [], tmp_path / "runs" / "adapter"
    monkeypatch.setattr("tqdm.tqdm.set_postfix", interrupt_step_ten)
    arguments = [checkpoint, str(text_path), str(output_directory), "--learning-rate=0.03"]
    finetune.main([*arguments, *OPTIONS])
    output = capsys.readouterr().out
    before, after = map(float, re.findall(r"Held-out loss .*: (.*)", output))
    assert "after 10 steps" in output and after < before - 0.05

    model = load_decoder(checkpoint, "float32")
    jmoe.interop.load_peft(model.get_moe_layers(), checkpoint, output_directory)
    held_out = command_line.load_sequences(checkpoint, text_path, 8, 2)[-2:]
    assert finetune.compute_loss(model, held_out) == pytest.approx(after, abs=1e-5)


def test_generation_loads_the_adapter(checkpoint, tmp_path, capsys):
    arguments = [checkpoint, "fox", "--adapter", tmp_path]
    assert "adapter_config.json" in checkpoints.get_error_message(generate.main, arguments, capsys)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        (b"a" * 32, "has 32 tokens, but 4 sequences of length 8 need 33"),
        (b"", "has 0 tokens"),
        (b"\xff" * 99, "text.txt is not UTF-8"),
    ],
)
def test_an_invalid_text_is_reported(contents, message, checkpoint, tmp_path, capsys):
    if contents is not None:
        (tmp_path / "text.txt").write_bytes(contents)
    arguments = [checkpoint, tmp_path / "text.txt", tmp_path / "adapter", *OPTIONS]
    assert message in checkpoints.get_error_message(finetune.main, arguments, capsys)
    assert not (tmp_path / "adapter").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [(".", "is not empty"), ("text.txt", "is not empty"), ("text.txt/adapter", "Not a directory")],
)
def test_the_output_directory_is_checked_first(name, message, text_path, tmp_path, capsys):
    arguments = [tmp_path / "absent", text_path, tmp_path / name]
    assert message in checkpoints.get_error_message(finetune.main, arguments, capsys)
    assert text_path.read_text() == TEXT * 2


def test_each_token_is_a_target_once(checkpoint, text_path):
    sequences = command_line.load_sequences(checkpoint, text_path, 8, 1)
    assert "".join(ALPHABET[i] for i in sequences[:, 1:].ravel()) == (TEXT * 2)[1:89]


def test_perplexity_matches_the_loss_of_transformers(tmp_path, capsys):
    expected = checkpoints.load_expected("olmoe")
    token_ids, logits = expected["token_ids"][0], expected["logits"][0]
    (tmp_path / "text.txt").write_text("".join(ALPHABET[i] for i in token_ids) + TEXT)
    options = ["--sequences=1", "--sequence-length=8", "--dtype=float32", "--formats=int4"]
    perplexity.main([checkpoints.get_checkpoint("olmoe"), str(tmp_path / "text.txt"), *options])
    baseline, quantized = map(float, re.findall(r"perplexity (\S+)", capsys.readouterr().out))
    losses = np.log(np.exp(logits[:-1]).sum(-1)) - logits[range(8), token_ids[1:]]
    assert baseline == pytest.approx(np.exp(losses.mean()), rel=1e-4)
    assert 0 < abs(quantized / baseline - 1) < 0.3
