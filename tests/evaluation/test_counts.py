import jiwer
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evomerge.evaluation.alignment import aligned_pairs
from evomerge.evaluation.counts import Edits, pool, score, usual_metric
from evomerge.evaluation.normalizers import none, plain
from evomerge.speech.utterance import Utterance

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


@given(SENTENCES, SENTENCES, st.sampled_from(["wer", "cer"]))
def test_an_alignment_holds_both_texts_and_the_errors_that_were_counted(reference, hypothesis, metric):
    pairs, edits = aligned_pairs(reference, hypothesis, metric), score(reference, hypothesis, (), none).edits(metric)
    join = (" " if metric == "wer" else "").join
    assert (join(p.said for p in pairs if p.said), join(p.heard for p in pairs if p.heard)) == (reference, hypothesis)
    marks = [pair.mark for pair in pairs]
    assert [*map(marks.count, "SDI")] == [edits.substitutions, edits.deletions, edits.insertions]


def test_segmentation_and_punctuation_are_no_errors_in_writing_without_spaces():
    assert score("今天 天气 很 好", "今天天气、很好。", (), plain).characters == Edits(length=6)
    assert score("오늘 날씨", "오늘날씨", (), plain).characters == Edits(deletions=1, length=5)


@pytest.mark.parametrize(
    ("text", "language", "metric"),
    [
        ("今天天气很好", None, "cer"),
        ("きょうはiPhoneを買った", None, "cer"),
        ("สวัสดีครับ", None, "cer"),
        ("ni hao", "zh-CN", "cer"),
        ("sawatdi", "Thai", "cer"),
        ("ni hao", "cmn_hans_cn", "cer"),
        ("nong ho", "<|wuu|>", "cer"),
        ("오늘 날씨", "ko", "wer"),
        ("काम और कीमा", "hi", "wer"),
        ("the sign 好 means good", None, "wer"),
    ],
)
def test_the_default_metric_follows_the_language_or_the_writing(text, language, metric):
    assert usual_metric([Utterance(id="a", text=text, audio=None, place="", language=language)]) == metric
