import json

import pytest

import evomerge
from evomerge.evaluation.alignment import aligned_pairs
from evomerge.evaluation.single_model import UtteranceErrors
from evomerge.reporting.evaluations import aligned_lines
from evomerge.study.loaded import LoadedStudy
from tiny import edited, save_clips

OPTIONS = ["--language", "fr", "--max-new-tokens", 5]


def test_hypotheses_and_the_worst_utterances_agree_with_the_totals(family, study, tmp_path, cli):
    command = ["evaluate", family / "b", study.parent / "f-dev.jsonl", *OPTIONS, "--hypotheses", tmp_path / "h.jsonl"]
    result = json.loads(cli(*command, "--worst", 2, "--json")[1])
    [total] = result["domains"].values()
    counts = [json.loads(line)["words"] for line in (tmp_path / "h.jsonl").read_text().splitlines()]
    kinds = ("substitutions", "deletions", "insertions")
    assert [sum(row[kind] for row in counts) for kind in kinds] == [total[kind] for kind in kinds]
    errors = sorted((sum(row[kind] for kind in kinds) for row in counts), reverse=True)
    assert [one["errors"] for one in result["worst"]] == errors[:2]
    assert sum(errors) == total["errors"] > 0

    status, _, err = cli(*command)
    assert (status, "--overwrite" in err) == (2, True)
    assert cli(*command, "--worst", 2, "--overwrite")[1].count("said:") == 2
    assert "an input" in cli(*command[:-1], command[2], "--overwrite")[2]


def test_hypotheses_never_take_the_place_of_a_users_file(family, tmp_path, cli):
    manifest = save_clips(tmp_path / "set.jsonl", ["a b"])
    command = ["evaluate", family / "b", manifest, *OPTIONS, "--overwrite", "--hypotheses"]
    other = save_clips(tmp_path / "other.jsonl", ["c"])
    for file in (manifest, other, tmp_path / "set-0.wav"):
        before = file.read_bytes()
        assert (cli(*command, file)[0], file.read_bytes()) == (2, before)

    hypotheses = tmp_path / "heard.jsonl"
    assert cli(*command, hypotheses)[0] == 0
    annotated = hypotheses.read_text().replace("}\n", ', "note": "mumbled"}\n')
    hypotheses.write_text(annotated)
    assert cli(*command, hypotheses)[0] == 0
    assert (tmp_path / "heard.earlier-1.jsonl").read_text() == annotated != hypotheses.read_text()


def test_flags_describe_the_data(family, study, tmp_path, cli):
    table = tmp_path / "takes.txt"
    table.write_text("take;said\n" + "".join(f"{study.parent}/f-dev-{n}.wav;a b\n" for n in range(3)))
    flags = ["--format", "csv", "--column", "audio=take", "--column", "text=said", "--limit", 2, "--json"]
    score = json.loads(cli("evaluate", family / "a", table, *OPTIONS, *flags)[1])["domains"][str(table)]
    assert (score["utterances"], score["words"]) == (2, 4)
    assert "such as text=said" in cli("evaluate", family / "a", table, "--column", "said")[2]


def test_a_set_with_no_words_shows_what_is_hallucinated(family, study, tmp_path):
    noise, speech = save_clips(tmp_path / "noise.jsonl", ["", "..."]), study.parent / "f-dev.jsonl"
    result = evomerge.evaluate(family / "b", [noise, speech], language="fr", max_new_tokens=5)
    score = result.domains[str(noise)]
    assert (score.words, score.errors, score.wer) == (0, score.insertions, score.insertions / 2)
    assert score.insertions > 0
    assert result.mean == result.domains[str(speech)].wer


def test_a_studys_evaluator_section_is_used_and_flags_override_it(family, study, tmp_path):
    (tmp_path / "own.py").write_text("def same(text):\n    return 'word'\n")
    file = edited(study, tmp_path, "max_new_tokens: 5", "max_new_tokens: 5, normalizer: 'own.py:same'")
    arguments = family / "b", study.parent / "f-dev.jsonl"
    assert evomerge.evaluate(*arguments, language="fr", evaluator=file).mean == 0
    result = evomerge.evaluate(*arguments, language="fr", evaluator=file, normalizer="Plain", metric="CER")
    assert result.mean == result.domains[str(arguments[1])].cer > 0


def test_each_domain_has_its_own_normaliser_and_default_metric(study, tmp_path):
    (tmp_path / "own.py").write_text("clean = lambda text: text.upper()\n")
    chinese = save_clips(tmp_path / "zh.jsonl", ["今天天气很好"], seed=9)
    file = edited(study, tmp_path, "evaluator:", f"  zh: {{dev: {chinese}, normalizer: 'own.py:clean'}}\nevaluator:")
    loaded = LoadedStudy(file, {})
    assert loaded.metrics == {"fr": "wer", "it": "wer", "zh": "cer"}
    assert [loaded.data["dev"][name].normalize("A, b") for name in ("fr", "zh")] == ["a b", "A, B"]
    assert "the code of own.py:clean" in loaded.inputs()


@pytest.mark.parametrize(
    ("reference", "hypothesis", "metric", "lines"),
    [
        (
            "a b c sat d",
            "b c sit d no",
            "wer",
            ["said:  a b c sat d **", "heard: * b c sit d no", "       D     S     I"],
        ),
        ("天气好", "天\x1b好", "cer", ["said:  天 气 好", "heard: 天 \ufffd  好", "          S"]),
    ],
)
def test_errors_stand_under_their_words(reference, hypothesis, metric, lines):
    assert (
        list(aligned_lines(UtteranceErrors("set", "x", 3, aligned_pairs(reference, hypothesis, metric)), 80))[1:]
        == lines
    )
