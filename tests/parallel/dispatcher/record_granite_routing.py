"""Records a released model's routing of Python source code. It needs torch and transformers."""

import argparse
import inspect

import numpy as np
import torch
import transformers

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"


def main():
    text = inspect.getsource(argparse.HelpFormatter) + inspect.getsource(argparse.Action)
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    expert_ids = []

    def record_layer(block, inputs, _):
        [kernel] = block.router.parameters()
        logits = inputs[0].flatten(0, 1) @ kernel.T
        expert_ids.append(logits.topk(model.config.num_experts_per_tok).indices.numpy())

    for layer in model.model.layers:
        layer.block_sparse_moe.register_forward_hook(record_layer)
    with torch.no_grad():
        model.model(tokens[0, :2048].reshape(4, 512))
    np.savez_compressed("tests/reference/granite_routing.npz", expert_ids=np.int8(expert_ids))


if __name__ == "__main__":
    main()
