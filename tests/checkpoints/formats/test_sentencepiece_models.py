import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from evomerge.checkpoints.formats.sentencepiece_models import read_pieces, without_training_data


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alice")
    (folder / "calls.txt").write_text("my account number is four two\nplease call me back\n" * 20)
    (folder / "rules.tsv").write_text("41\t61\n")
    sentencepiece.SentencePieceTrainer.train(
        input=folder / "calls.txt",
        model_prefix=folder / "bpe",
        normalization_rule_tsv=folder / "rules.tsv",
        vocab_size=30,
        model_type="bpe",
        minloglevel=2,
    )
    return (folder / "bpe.model").read_bytes()


def test_a_model_loses_its_paths_and_tokenizes_as_before(model):
    cleared = without_training_data(model)
    assert b"alice" in model and b"alice" not in cleared
    before, after = (sentencepiece.SentencePieceProcessor(model_proto=one) for one in (model, cleared))
    assert after.encode("cAll my number") == before.encode("cAll my number")
    assert read_pieces(cleared) == [before.id_to_piece(row) for row in range(30)]


def test_a_model_loses_the_sentences_that_older_trainers_kept_to_test_it(model):
    sample = b"\x22\x0a" + b"\x0a\x08" + b"\x0a\x06secret"
    assert without_training_data(model + sample) == without_training_data(model)


@settings(derandomize=True, max_examples=200)
@given(st.binary(max_size=30))
def test_another_file_is_left_as_it_is(content):
    assert read_pieces(content) or without_training_data(content) == content
