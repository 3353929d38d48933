"""Prints a model's perplexity on a text file, unquantized and in each format of its experts."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

import command_line
from decoder import Decoder, load_config, load_decoder

BATCH_SIZE = 4


def compute_token_losses(model: Decoder, sequences: np.ndarray) -> np.ndarray:
    """Returns the cross-entropy of every target token of `sequences`, flattened."""
    # Without an outer `jax.jit`, one block is compiled and not all of them.
    batches = np.split(sequences, range(BATCH_SIZE, len(sequences), BATCH_SIZE))
    progress = tqdm(batches, "Evaluating", unit="batch", leave=False)
    return np.concatenate([np.asarray(model.compute_losses(b), float) for b in progress]).ravel()


def main(argv: Sequence[str] | None = None) -> None:
    parser = command_line.make_parser(__doc__)
    add, formats = parser.add_argument, command_line.FORMATS
    add("text", type=Path, help="a UTF-8 file")
    add("--formats", nargs="*", choices=formats, default=formats, help="to compare")
    add("--sequences", type=command_line.parse_count, default=4, help="from the file's start")
    add("--sequence-length", type=command_line.parse_count, default=512, help="in tokens")
    options = parser.parse_args(argv)

    with command_line.report_errors(parser):
        load_config(options.model)  # Rejects an unsupported model first.
        sequences = command_line.load_sequences(
            options.model, options.text, options.sequence_length, options.sequences
        )[: options.sequences]
        baseline = compute_token_losses(load_decoder(options.model, options.dtype), sequences)
        print(f"checkpoint  perplexity {np.exp(baseline.mean()):.3f}", flush=True)
        for format in options.formats:
            losses = compute_token_losses(
                load_decoder(options.model, options.dtype, format), sequences
            )
            # The standard error of the paired differences, which treats tokens as independent.
            differences = losses - baseline
            ratio, error = np.exp(differences.mean()), differences.std() / np.sqrt(len(losses))
            print(
                f"{format:<10}  perplexity {np.exp(losses.mean()):.3f}  "
                f"change {ratio - 1:+.1%} +/- {ratio * error:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
