"""Compares a real model with transformers. It downloads 2.7 GB, so it runs only on request."""

import codecs
import os

import jax
import numpy as np
import pytest

import jmoe
from tests import oracle

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"

pytestmark = pytest.mark.skipif(
    not os.environ.get("JMOE_REAL_CHECKPOINT"),
    reason="Install torch and transformers, and set JMOE_REAL_CHECKPOINT=1.",
)


def record_blocks(text):
    """Each MoE block's input and output, when transformers runs on `text` in float32."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    records = []
    for block in model.model.layers:
        block.block_sparse_moe.register_forward_hook(
            lambda _, inputs, y: records.append((inputs[0].numpy().copy(), y.numpy().copy()))
        )
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt"))
    return records


def test_every_block_of_granite():
    import this  # The Zen of Python, in ROT13.

    records = record_blocks(codecs.decode(this.s, "rot13"))
    call = jax.jit(lambda moe, x: moe(x)[0])
    errors, token_errors = [], []
    for layer, (x, expected) in enumerate(records):
        y = np.asarray(call(jmoe.interop.from_huggingface(NAME, layer), x))
        errors.append(oracle.compute_relative_error(y, expected))
        token_errors += map(oracle.compute_relative_error, y[0], expected[0])
    print(f"{x.shape[1]} tokens. Worst block: {max(errors):.1e}, token: {max(token_errors):.1e}")
    assert len(errors) == 24 and all(error < 1e-4 for error in errors + token_errors)
