import jiwer
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evomerge.evaluation.counts import Edits, pool, score
from evomerge.evaluation.normalizers import none, plain

SENTENCES = st.lists(st.sampled_from(["a", "bb", "c"]), max_size=6).map(" ".join)


@given(st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1, max_size=6).filter(lambda pairs: pairs[0][0]))
def test_pooled_counts_give_jiwers_corpus_rates(pairs):
    results = [score(reference, hypothesis, (), plain) for reference, hypothesis in pairs]
    references, hypotheses = map(list, zip(*pairs, strict=True))
    assert pool(results, "wer").rate == pytest.approx(jiwer.wer(references, hypotheses))
    assert pool(results, "cer").rate == pytest.approx(jiwer.cer(references, hypotheses))


def test_an_empty_reference_counts_insertions():
    assert score("", "a b", (), plain).words == Edits(insertions=2, length=0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [(" L'Été,\tc'est 5 €! ", "l été c est 5"), ("\ufb01n e\u0301", "fin é"), ("काम और कीमा।", "काम और कीमा")],
)
def test_plain_folds_case_and_punctuation_but_keeps_marks(text, expected):
    assert plain(text) == expected


def test_none_only_splits_at_white_space():
    assert score("A\tb.", "a b.", (), none).words == Edits(substitutions=1, length=2)
