"""Domains whose dev sets have only audio."""

import json
import shutil

import pytest

import evomerge
from evomerge import InputError
from evomerge.evaluation import pieces
from evomerge.reporting.tables import result_tables
from evomerge.reporting.verdict import verdict
from evomerge.scoring import labels
from evomerge.scoring.workspace import open_workspace
from evomerge.study.loaded import LoadedStudy
from evomerge.workers.choice import PoolChoice
from tiny import edited, save_clips, stock_transcripts


@pytest.fixture(scope="module")
def unlabelled(family, study, tmp_path_factory):
    """`fr` is `a`'s, `it` is both parents', and `kept` is a guard. The clips are noise, so they must be declared."""
    folder = tmp_path_factory.mktemp("unlabelled")
    data = study.parent
    save_clips(folder / "kept.jsonl", [""] * 4, seed=9)
    (folder / "study.yaml").write_text(f"""\
base_model: {family}/base
models:
  a: {{path: {family}/a, domains: [fr, it]}}
  b: {{path: {family}/b, domains: [it]}}
domains:
  fr: {{dev: {{path: {data}/f-dev.jsonl, columns: {{text: none}}}}, test: {data}/f-test.jsonl, language: fr}}
  it: {{dev: {{path: {data}/i-dev.jsonl, columns: {{text: none}}}}, language: it}}
  kept: {{dev: {{path: {folder}/kept.jsonl, columns: {{text: none}}}}, language: fr, weight: 0, max_regression: 0.9}}
evaluator: {{max_new_tokens: 5}}
space: {{methods: [linear]}}
baselines: [a]
search: {{sample: 4, screening: exact}}
""")
    return folder / "study.yaml"


@pytest.fixture(scope="module")
def finished(unlabelled):
    run = unlabelled.with_name("run")
    return run, evomerge.search(unlabelled, run, trials=1)


def references(file, run):
    study = LoadedStudy(file, {}, out=run)
    with open_workspace(study, run, PoolChoice.of("local"), study.inputs(), []):
        return {name: [one.text for one in data.utterances] for name, data in study.data["dev"].items()}


def test_a_domains_parents_label_its_clips_in_turn(finished, family, study):
    run, summary = finished
    assert summary.model_labelled == {"fr": ["a"], "it": ["a", "b"], "kept": ["base"]}
    assert summary.baselines["a"].dev.domains["fr"] == 0 < summary.baselines["base"].dev.domains["fr"]
    heard = [stock_transcripts(family / parent, study.parent / "i-dev.jsonl", "it", 5) for parent in "ab"]
    stored = json.loads((run / "labels.json").read_text())["domains"]["it"]
    assert [label["text"] for label in stored] == [heard[index % 2][index] for index in range(5)]


def test_disagreement_is_never_passed_off_as_an_error_rate(finished):
    run, summary = finished
    tables = result_tables(summary)
    assert (tables["dev"].title, tables["test"].title) == ("Dev disagreement with model labels, %", "Test WER, %")
    assert (tables["dev"].header[1], tables["test"].header[1]) == ("fr (model-labelled)", "fr")
    said = " ".join(verdict(summary))
    assert "model-labelled: fr by a, it by a and b, kept by base." in said
    assert [claim for claim in ("On dev the winner", "From dev to test", "on dev it is worse") if claim in said] == []
    assert summary.best.drop is None
    assert "`fr` disagreement (model-labelled)" in (run / "best/README.md").read_text()
    assert "Dev is model-labelled in fr, it, kept." in (run / "report.html").read_text()


def test_a_resumed_run_keeps_its_labels(finished, unlabelled, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    record = json.loads((run / "labels.json").read_text())
    record["domains"]["fr"][0]["text"] = "as it was stored"
    (run / "labels.json").write_text(json.dumps(record))
    assert references(unlabelled, run)["fr"][0] == "as it was stored"


@pytest.mark.parametrize(("tolerance", "samples"), [(1.0, 10000), (-1.0, 8000)])
def test_the_base_hears_a_guard_slowed_unless_that_changes_too_much(
    tolerance, samples, unlabelled, tmp_path, monkeypatch
):
    heard = []
    prepare = pieces.prepare

    def noting_length(evaluator, audio, language):
        heard.append(len(audio))
        return prepare(evaluator, audio, language)

    monkeypatch.setattr(pieces, "prepare", noting_length)
    monkeypatch.setattr(labels, "_MOST_DISAGREEMENT", tolerance)
    references(unlabelled, tmp_path / "run")
    assert heard[:10] == [8000] * 10
    assert heard[-4:] == [samples] * 4


def test_a_weighted_domain_that_is_no_parents_is_refused(unlabelled, tmp_path):
    with pytest.raises(InputError, match=r"domains\.kept\.dev: it has no transcripts, and no model is known"):
        LoadedStudy(edited(unlabelled, tmp_path, "weight: 0, ", ""), {})


def test_a_test_set_still_needs_transcripts(unlabelled, study, tmp_path):
    test = f"{study.parent}/f-test.jsonl"
    with pytest.raises(InputError, match=r"domains\.fr\.test: .* it needs transcripts"):
        LoadedStudy(edited(unlabelled, tmp_path, test, f"{{path: {test}, columns: {{text: none}}}}"), {})
