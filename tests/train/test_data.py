import numpy as np
import pytest

from jmoe.train import data


def test_no_held_out_paragraph_of_the_default_text_is_trained_on():
    corpus = data.load_corpus(None, seq_len=64)
    train, held_out = (
        {tuple(paragraph.split()) for paragraph in part.tobytes().split(b"\n\n")[1:]}
        for part in (corpus.train, corpus.held_out)
    )
    assert len(held_out) > 100
    assert not train & held_out


def test_training_windows_reach_every_training_byte_and_no_other(tmp_path):
    (path := tmp_path / "text").write_bytes(bytes(range(100)))
    corpus = data.load_corpus(path, seq_len=8)
    batch = data.sample_training_batch(corpus.train, 2000, 8, seed=0, step=1)
    assert corpus.held_out.tolist() == list(range(90, 100))
    assert set(batch.inputs.flat) | set(batch.targets.flat) == set(range(90))
    assert (batch.targets == batch.inputs + 1).all()
    assert batch.mask.all()


def test_batches_depend_on_the_seed_and_the_step():
    def sample_inputs(seed, step):
        return data.sample_training_batch(np.arange(200), 8, 4, seed, step).inputs.tolist()

    assert sample_inputs(0, 1) == sample_inputs(0, 1)
    assert sample_inputs(0, 2) != sample_inputs(0, 1) != sample_inputs(1, 1)


@pytest.mark.parametrize("length", [2, 15, 16, 17, 100])
def test_evaluation_predicts_each_byte_once(length):
    batches = data.iterate_evaluation_batches(np.arange(length), batch_size=3, seq_len=5)
    assert [t for batch in batches for t in batch.targets[batch.mask]] == list(range(1, length))


@pytest.mark.parametrize("seq_len", [1, 17, 18, 26, 64, 89])
def test_the_minimum_length_in_the_error_is_sufficient(tmp_path, seq_len):
    (path := tmp_path / "text").write_bytes(b"")
    with pytest.raises(ValueError, match="has 0 bytes, which is too short") as error:
        data.load_corpus(path, seq_len)
    path.write_bytes(b"x" * int(str(error.value).split("needs ")[1].split(".")[0]))
    assert len(data.load_corpus(path, seq_len).train) > seq_len
