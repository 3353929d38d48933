"""Writes tests/reference/decoders: tiny random checkpoints, and what transformers computes on them.

Run it with torch and transformers: python -m tests.examples.record_decoders
"""

import numpy as np
import tokenizers
import torch
import transformers

from tests.examples.checkpoints import ALPHABET, DIRECTORY

PROMPT = "the fox "
NEW_TOKEN_COUNT = 6

# The constants differ from the defaults, so that ignoring one changes the logits.
COMMON_FIELDS = dict(
    vocab_size=len(ALPHABET) + 1,
    hidden_size=16,
    intermediate_size=8,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts_per_tok=2,
    max_position_embeddings=32,
    rms_norm_eps=0.02,
    rope_theta=50.0,
    eos_token_id=len(ALPHABET),
)
FAMILY_FIELDS = {
    "granitemoe": dict(
        num_local_experts=4,
        tie_word_embeddings=True,
        attention_multiplier=0.3,
        embedding_multiplier=1.5,
        residual_multiplier=0.7,
        logits_scaling=2.0,
    ),
    "qwen3_moe": dict(num_experts=4, moe_intermediate_size=8, head_dim=8, norm_topk_prob=True),
    "olmoe": dict(num_experts=4),
}


def make_tokenizer():
    vocabulary = {token: index for index, token in enumerate([*ALPHABET, "<eos>"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    return transformers.TokenizersBackend(tokenizer_object=tokenizer, eos_token="<eos>")


@torch.no_grad()
def record_decoder(model_type):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, **COMMON_FIELDS, **FAMILY_FIELDS[model_type]
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for parameter in model.parameters():
        parameter.copy_(torch.randn(parameter.shape) * 0.4 + (parameter.ndim == 1))
    # OLMoE's checkpoint has several files and an index.
    directory, shard_size = DIRECTORY / model_type, "8KB" if model_type == "olmoe" else "1MB"
    model.save_pretrained(directory, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(directory)

    # `model.float()` would keep any buffer that bfloat16 has rounded.
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    prompt = make_tokenizer()(PROMPT, return_tensors="pt").input_ids
    generated = model.generate(prompt, do_sample=False, max_new_tokens=NEW_TOKEN_COUNT)
    token_ids = torch.randint(len(ALPHABET), (2, 9))
    output = model(token_ids)
    np.savez(
        directory / "expected.npz",
        token_ids=token_ids,
        logits=output.logits,
        generated_ids=generated[0, len(PROMPT) :],
    )


if __name__ == "__main__":
    for model_type in FAMILY_FIELDS:
        record_decoder(model_type)
