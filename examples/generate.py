"""Continues a prompt, and prints each token as it is generated."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import transformers

import command_line
import jmoe
from decoder import Decoder, KVCache, load_config, load_decoder


def generate_tokens(
    model: Decoder,
    prompt_ids: Sequence[int],
    max_new_tokens: int,
    temperature: float = 0.0,
    seed: int = 0,
) -> Iterator[int]:
    """Yields the token ids that follow `prompt_ids`. A `temperature` of 0 is greedy decoding."""
    # Flattening a module runs Python code for each submodule, so it is done once and not per token.
    weights, structure = jax.tree.flatten(model)

    @functools.partial(jax.jit, donate_argnames="caches")
    def sample_token(
        weights: list[jax.Array], token_ids: jax.Array, caches: tuple[KVCache, ...], offset: int
    ) -> tuple[jax.Array, tuple[KVCache, ...]]:
        model = jax.tree.unflatten(structure, weights)
        output = model(token_ids, caches, offset)
        logits = model.compute_logits(output.hidden_states[:, -1:])
        if temperature == 0:
            return logits.argmax(axis=-1), output.caches
        key = jax.random.fold_in(jax.random.key(seed), offset)
        return jax.random.categorical(key, logits / temperature), output.caches

    caches = model.init_caches(1, len(prompt_ids) + max_new_tokens)
    token_ids, offset = jnp.array([prompt_ids]), 0
    for _ in range(max_new_tokens):  # The first iteration is the prefill.
        next_ids, caches = sample_token(weights, token_ids, caches, offset)
        token_ids, offset = next_ids, offset + token_ids.shape[1]
        yield token_ids.item()


def load_stop_ids(source: str) -> set[int]:
    """Returns the end-of-sequence ids of `generation_config.json`, or else of `config.json`."""
    try:
        stop_ids = transformers.GenerationConfig.from_pretrained(source).eos_token_id
    except OSError:
        stop_ids = transformers.AutoConfig.from_pretrained(source).eos_token_id
    return set(stop_ids) if isinstance(stop_ids, list) else {stop_ids} - {None}


def main(argv: Sequence[str] | None = None) -> None:
    parser = command_line.make_parser(__doc__)
    add = parser.add_argument
    add("prompt", help="the text to continue")
    add("--chat", action="store_true", help="put the prompt in the model's chat template")
    add("--format", choices=command_line.FORMATS, help="quantize the experts")
    add("--adapter", help="a PEFT adapter of the experts, such as finetune.py writes")
    add("--max-new-tokens", type=command_line.parse_count, default=64, help="the output's limit")
    add("--temperature", type=command_line.parse_nonnegative, default=0.0, help="0 is greedy")
    add("--seed", type=int, default=0, help="for sampling")
    options = parser.parse_args(argv)

    with command_line.report_errors(parser):
        load_config(options.model)  # Rejects an unsupported model first.
        tokenizer = command_line.load_tokenizer(options.model)
        if options.chat:
            messages = [{"role": "user", "content": options.prompt}]
            encoding = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        else:
            encoding = tokenizer(options.prompt)
        if not encoding["input_ids"]:
            raise ValueError(f"prompt={options.prompt!r} has no tokens.")
        stop_ids = load_stop_ids(options.model)
        model = load_decoder(options.model, options.dtype, options.format)
        if options.adapter is not None:
            jmoe.interop.load_peft(model.get_moe_layers(), options.model, options.adapter)

        token_ids = generate_tokens(
            model, encoding["input_ids"], options.max_new_tokens, options.temperature, options.seed
        )
        streamer = transformers.TextStreamer(tokenizer)
        for token_id in itertools.takewhile(lambda token_id: token_id not in stop_ids, token_ids):
            streamer.put(np.array([token_id]))
        streamer.end()


if __name__ == "__main__":
    main()
