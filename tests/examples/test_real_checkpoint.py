"""Compares the example with transformers on a real model. It runs only on request."""

import os
import re
import subprocess
import sys
from pydoc_data.topics import topics

import pytest

import command_line
import finetune
from decoder import load_decoder
from generate import generate_tokens

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"

pytestmark = pytest.mark.skipif(
    not os.environ.get("JMOE_REAL_CHECKPOINT"),
    reason="Install torch and peft, and set JMOE_REAL_CHECKPOINT=1. It downloads 2.7 GB.",
)


def generate_with_transformers(prompt_ids, token_count):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    output = model.generate(torch.tensor([prompt_ids]), do_sample=False, max_new_tokens=token_count)
    return output[0, len(prompt_ids) :].tolist()


def test_greedy_tokens_equal_transformers():
    tokenizer = command_line.load_tokenizer(NAME)
    prompt_ids = tokenizer.encode("A mixture of experts is a neural network that")
    expected = generate_with_transformers(prompt_ids, 32)
    token_ids = list(generate_tokens(load_decoder(NAME, "float32"), prompt_ids, 32))
    print(repr(tokenizer.decode(token_ids)))
    assert token_ids == expected


def test_transformers_reproduces_the_fine_tuned_loss(tmp_path):
    import torch
    import transformers

    text_path, adapter = tmp_path / "text.txt", tmp_path / "adapter"
    text_path.write_text(" ".join(topics["execmodel"].split())[:2000], "utf-8")
    options = ["--steps=4", "--batch-size=1", "--sequence-length=64", "--dtype=float32"]
    # In a subprocess, so that its memory is released before transformers loads the model.
    command = [sys.executable, finetune.__file__, NAME, text_path, adapter, *options]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    before, after = map(float, re.findall(r"Held-out loss .*: (.*)", output))

    model = transformers.AutoModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    held_out = torch.tensor(command_line.load_sequences(NAME, text_path, 64, 1)[-1:]).long()
    with torch.no_grad():
        expected = model(held_out, labels=held_out).loss.item()
    print(f"{output}transformers: {expected:.6f}")
    assert after == pytest.approx(expected, abs=1e-4) and after < before - 0.01
