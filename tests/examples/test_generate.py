"""The example's generation command."""

import json

import pytest

import generate
from decoder import load_decoder
from tests.examples import checkpoints
from tests.examples.checkpoints import ALPHABET


def test_greedy_text_matches_transformers_up_to_a_stop_token(tmp_path, capsys):
    expected = checkpoints.load_expected("qwen3_moe")
    *generated_ids, stop_id = expected["generated_ids"][:5].tolist()
    assert stop_id not in generated_ids
    directory = checkpoints.copy_checkpoint("qwen3_moe", tmp_path)
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": [31, stop_id]}))
    # The template completes the recorded prompt.
    (directory / "chat_template.jinja").write_text(
        "the {{ messages[0].content }}{{ ' ' if add_generation_prompt }}"
    )
    generate.main([str(directory), "fox", "--chat", "--dtype=float32", "--max-new-tokens=9"])
    assert capsys.readouterr().out == "".join(ALPHABET[i] for i in generated_ids) + "\n"


def test_sampling_uses_a_new_key_for_each_token():
    model = load_decoder(checkpoints.get_checkpoint("granitemoe"))
    token_ids = list(generate.generate_tokens(model, [3], 24, temperature=1e4))  # Uniform.
    assert len(token_ids) == 24 and len(set(token_ids)) > 10


def test_stop_ids_default_to_the_model_config(tmp_path):
    directory = checkpoints.copy_checkpoint("olmoe", tmp_path, eos_token_id=5)
    (directory / "generation_config.json").unlink()
    assert generate.load_stop_ids(str(directory)) == {5}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "prompt='' has no tokens"),
        (["fox", "--max-new-tokens=30"], "33 tokens exceeds max_position_embeddings=32"),
        (["fox", "--max-new-tokens=0"], "expected a positive integer"),
        (["fox", "--temperature=nan"], "expected a finite number"),
        (["fox", "--chat"], "chat_template"),
    ],
)
def test_an_invalid_option_is_reported(arguments, message, capsys):
    arguments = [checkpoints.get_checkpoint("granitemoe"), *arguments]
    assert message in checkpoints.get_error_message(generate.main, arguments, capsys)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file_is_reported(name, tmp_path, capsys):
    directory = checkpoints.copy_checkpoint("qwen3_moe", tmp_path)
    (directory / name).unlink()
    assert name in checkpoints.get_error_message(generate.main, [directory, "fox"], capsys)


def test_a_missing_directory_is_reported(tmp_path, capsys):
    message = checkpoints.get_error_message(generate.main, [tmp_path / "absent", "fox"], capsys)
    assert "absent is neither a directory nor a Hub name" in message
