"""Term lists: reading, counting, and their say in a search."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evomerge
from evomerge import InputError
from evomerge.evaluation.normalizers import plain
from evomerge.evaluation.term_files import read_terms
from evomerge.evaluation.terms import TermCounts, TermList, total
from sleepy import PLAIN, sleepy
from tiny import save_clips, stock_transcripts


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", "aspirin\nVitamin B-12\n"),
        ("list.txt", "\ufeff# drugs\r\n\r\n- aspirin \r\n2. Vitamin B-12"),
        ("list.txt", "Terms:\naspirin\nVitamin B-12\n"),
        ("list.csv", '"aspirin",,\n"Vitamin B-12",,\n,,\n'),
        ("list.csv", "Drugs\n\nID;Drug name;Note\n1;aspirin;a, b\n;;\nID;Drug name;Note\n2;Vitamin B-12;\n"),
        ("list.tsv", "name\tTERM\nx\taspirin\ny\tVitamin B-12\n"),
    ],
)
def test_a_list_is_read_as_users_save_it(name, text, tmp_path):
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert read_terms(tmp_path / name) == ["aspirin", "Vitamin B-12"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("list.txt", "aspirin, codeine, insulin", "line 1: .* has several fields"),
        ("list.csv", "x,y\naspirin,3", "line 1: .* has several fields"),
        ("list.csv", "id,term\n1,acid, folic", "line 2: it has more fields"),
        ("list.csv", "term\n\n", "lists no terms"),
    ],
)
def test_an_ambiguous_list_is_refused(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_terms(tmp_path / name)


def test_whole_words_match_the_longer_term_counts_and_signs_need_no_spaces():
    terms = TermList(["Vitamin B-12", "vitamin", "ace", "ACE", "阿司匹林", "?"], plain)
    pairs = [("vitamin b 12 in its place", "vitamin b twelve in its ace", "en"), ("吃阿司匹林", "吃 阿司 匹林", "zh")]
    assert terms.count(pairs) == {
        "Vitamin B-12": TermCounts(said=1, heard=0, found=0),
        "ace": TermCounts(0, 1, 0),
        "vitamin": TermCounts(0, 1, 0),
        "阿司匹林": TermCounts(1, 1, 1),
    }


@given(st.lists(st.tuples(*[st.lists(st.sampled_from("abc"), max_size=6)] * 2), max_size=5))
def test_the_errors_are_the_differences_in_each_clips_counts(clips):
    pairs = [(" ".join(said), " ".join(heard), None) for said, heard in clips]
    edits = total(TermList(["a", "b"], plain).count(pairs).values()).edits
    assert edits.errors == sum(abs(said.count(term) - heard.count(term)) for said, heard in clips for term in "ab")
    assert edits.length == sum(term != "c" for said, _ in clips for term in said)


def test_a_transcribed_folder_is_a_manifest_on_which_its_model_finds_every_term(family, tmp_path, cli):
    clips = save_clips(tmp_path / "audio" / "clips.jsonl", [""] * 2)
    expected = [text.strip() for text in stock_transcripts(family / "a", clips, "fr", 4)]
    clips.unlink()
    flags, manifest = ["--language", "fr", "--max-new-tokens", 4], tmp_path / "out.jsonl"
    assert cli("transcribe", family / "a", tmp_path / "audio", "--out", manifest, *flags)[0] == 0
    assert [json.loads(line)["text"] for line in manifest.read_text().splitlines()] == expected
    assert "exists" in cli("transcribe", family / "a", tmp_path / "audio", "--out", manifest)[2]

    (terms := tmp_path / "terms.txt").write_text(f"{plain(expected[0])}\nnever said\n")
    [own] = json.loads(cli("evaluate", family / "a", manifest, "--terms", terms, "--json", *flags)[1])["terms"].values()
    assert (own["recall"], own["precision"], list(own["by_term"])) == (1, 1, [plain(expected[0])])
    assert ["(all", "terms)", str(own["said"]), "0", "0.0", "-"] in [
        line.split() for line in cli("evaluate", family / "b", manifest, "--terms", terms, *flags)[1].splitlines()
    ]


def test_terms_are_reported_and_steer_only_when_asked_to(tmp_path):
    with sleepy(tmp_path) as study:

        def search(name, terms):
            domains = study.domains | {"d0": study.domains["d0"] | {"terms": terms}}
            return evomerge.search(study(name, domains=domains, space=PLAIN), tmp_path / name, trials=6)

        reported, steered = search("reported", ["yes"]), search("steered", {"list": ["yes"], "weight": 100})
        with pytest.raises(InputError, match="none of them is said"):
            search("unsaid", {"list": ["maybe"], "max_regression": 0.01})
    rates = reported.best.test.domains
    assert reported.best.test.mean == pytest.approx(sum(rates[f"d{number}"] for number in range(4)) / 4)
    [term] = reported.terms
    assert (term.said, rates["d0 terms"]) == (24 * 8, pytest.approx(1 - term.found / term.said))
    assert "(all terms)" in (tmp_path / "reported" / "tables" / "terms.csv").read_text()
    assert steered.best.test.domains["d0 terms"] < rates["d0 terms"]
