"""A speech engineer's jobs from end to end, on the folders of a real `Seq2SeqTrainer`. Averaging has its own file."""

import json
import shutil

import pandas as pd
import peft
import pytest
import torch
from trainers import train
from transformers import WhisperForConditionalGeneration

import evomerge
from evomerge import InputError, Summary
from evomerge.calibration.statistics import Statistics
from evomerge.searching.trials import TrialLog
from evomerge.study.drafting.extension import EARLIER
from evomerge.study.earlier_runs import EarlierRun
from tiny import edit_json, record, same_files, save_clips, weights

DECODING = {"language": "fr", "max_new_tokens": 4}
LAYER = "model.encoder.layers.1.fc2.weight"
NAMES = ("calls", "clinic", "radio")


def rows(manifest):
    return [json.loads(line) for line in manifest.read_text().splitlines()]


@pytest.fixture(scope="module")
def work(family, tmp_path_factory):
    """Three LoRA runs in `exp`. Each one's domain in `data` is transcribed by it."""
    folder = tmp_path_factory.mktemp("work")
    for seed, name in enumerate(NAMES):
        torch.manual_seed(seed)
        train(family / "base", folder / "exp" / name, lora=True, targets=["fc1", "fc2", "v_proj"], seed=seed)
        for offset, split in enumerate(("dev", "test")):
            audio = save_clips(folder / "audio" / name / f"{split}.jsonl", [""] * 6, 2 * seed + offset)
            clips = [audio.parent / row["audio_filepath"] for row in rows(audio)]
            evomerge.transcribe(folder / "exp" / name, clips, folder / "data" / name / f"{split}.jsonl", **DECODING)
    return folder


def study(family, work, **more):
    def domain(name):
        return {split: work / "data" / name / f"{split}.jsonl" for split in ("dev", "test")} | {"language": "fr"}

    return {
        "base_model": family / "base",
        "models": {name: work / "exp" / name for name in NAMES[:2]},
        "domains": {name: domain(name) for name in NAMES[:2]},
        "evaluator": {"max_new_tokens": 4},
        "space": {"methods": ["regmean"]},
        "search": {"sample": 4, "trials": 2, "refit": False},
        **more,
    }


@pytest.fixture(scope="module")
def first(family, work):
    """From a notebook, with one set in memory, a term list, and a model in production."""
    content = study(family, work, against={"production": work / "exp" / "calls"})
    clinic = content["domains"]["clinic"]
    clinic["test"] = pd.DataFrame(rows(clinic["test"]))
    clinic["terms"] = [word for text in clinic["test"]["text"] for word in text.split() if word.isalpha()][:3]
    return evomerge.search(content, work / "first")


def in_peft(family, adapter):
    return peft.PeftModel.from_pretrained(WhisperForConditionalGeneration.from_pretrained(family / "base"), adapter)


def rate_in_peft(family, work, adapter, name="calls"):
    merged = in_peft(family, adapter).merge_and_unload()
    return evomerge.evaluate(merged, work / "data" / name / "test.jsonl", reference=family / "base", **DECODING).mean


def test_a_notebook_search_ends_in_a_decision_that_gates_and_in_terms(first, work, cli):
    run = work / "first"
    assert first == Summary.load(run) and first.best.trial is not None
    assert first.against == "production" and first.baselines["production"].test.domains["calls"] == 0
    assert cli("report", run, "--gate")[0] == {"ship": 0, "do not ship": 3, "too little data": 4}[first.decision.answer]
    assert f"**{first.decision.answer}**" in (first.model_path / "README.md").read_text()
    assert first.terms and all(term.said for term in first.terms)
    assert len(first.to_pandas()) > 4


def test_a_data_set_is_forgotten(first, work, cli, tmp_path):
    run = shutil.copytree(work / "first", tmp_path / "run")
    text = json.dumps(rows(work / "data" / "calls" / "test.jsonl")[0]["text"].strip(), ensure_ascii=False)[1:-1]

    def holders():
        return [file for file in run.glob("utterances/*") if any(text in line for line in calls(file))]

    def calls(file):
        return [line for line in file.read_text().split("\n") if '"domain": "calls"' in line]

    assert holders()
    assert cli("cache", "clear", work / "data" / "calls", "--run", run)[0] == 0
    assert not holders()


def test_the_winner_is_exported_as_an_exact_adapter_with_its_scores(first, family, work, cli, tmp_path):
    status, out, _ = cli("export", work / "first", tmp_path, "--format", "lora")
    adapter = tmp_path / f"trial-{first.best.trial}"
    assert (status, out.strip()) == (0, str(adapter))
    assert record(adapter)["adapter"] == {"rank": 4, "layers": 14, "truncated": 0, "weighted": 0, "whole": 0}
    assert rate_in_peft(family, work, adapter) == first.best.test.domains["calls"]
    assert "### Decision" in (adapter / "README.md").read_text()
    assert same_files(evomerge.merge(adapter.with_suffix(".yaml"), tmp_path / "again"), adapter)


def test_a_truncated_export_has_its_own_scores_or_none(first, family, work, tmp_path, caplog):
    [adapter] = evomerge.export(work / "first", tmp_path / "one", rank=1)
    rate, card = 100 * rate_in_peft(family, work, adapter), (adapter / "README.md").read_text()
    assert record(adapter)["adapter"]["weighted"] == 14
    assert f"This adapter, errors on test in %: calls {rate:.1f}, clinic" in caplog.text
    assert f"| This adapter | {rate:.1f} |" in card and "### Decision" not in card

    run = shutil.copytree(work / "first", tmp_path / "run")
    settings = json.loads((run / "run.json").read_text())["settings"]
    (tmp_path / "own.py").write_text(f"import os\nos.mkdir('{tmp_path}/ran')")
    settings["content"]["plugins"] = str(tmp_path / "own.py")
    edit_json(run / "run.json", settings=settings)
    [adapter] = evomerge.export(run, tmp_path / "two", rank=1)
    assert "has not been scored" in (adapter / "README.md").read_text() and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("directions", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_study_searches_among_adapters_and_scores_what_peft_loads(directions, family, work, tmp_path, monkeypatch):
    monkeypatch.setattr("evomerge.searching.run._SHORT_WAIT", -1)  # So that it takes a first look.
    content = study(family, work, adapter={"rank": 3}, baselines=["base"], space={})
    content["search"] |= {"refit": directions, "directions": directions, "trials": 1}
    summary = evomerge.search(content, run := tmp_path / "run")
    assert json.loads((run / "best" / "adapter_config.json").read_text())["r"] == 3
    assert rate_in_peft(family, work, run / "best") == summary.best.test.domains["calls"]
    assert summary.best.trial == 0 and bool(json.loads((run / "run.json").read_text())["refits"]) == directions
    assert same_files(evomerge.merge(run / "best.yaml", tmp_path / "again"), run / "best")

    [larger] = evomerge.export(run, tmp_path / "larger", rank=4)
    assert "| As searched, at rank 3 |" in (larger / "README.md").read_text()
    [last] = evomerge.export(run, tmp_path / "last")
    shutil.rmtree(run)
    assert same_files(evomerge.merge(last.with_suffix(".yaml"), tmp_path / "from audio"), last)


@pytest.mark.parametrize("directions", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_expert_is_added_without_the_old_audio_and_models(directions, family, work, cli, tmp_path):
    old = shutil.copytree(work, tmp_path / "old", ignore=shutil.ignore_patterns("first"))
    for manifest in old.glob("data/*/*.jsonl"):
        manifest.write_text(manifest.read_text().replace(str(work), str(old)))
    content = study(family, old, baselines=["base"])
    content["search"] |= {"directions": directions, "trials": 1}
    evomerge.search(content, tmp_path / "march")
    shutil.rmtree(old)

    new = ["--model", work / "exp" / "radio", "--data", work / "data" / "radio", "--language", "fr", "--trials", 4]
    status, out, errors = cli("extend", tmp_path / "march", *new)
    assert "are not scored, for want of data: calls, clinic." in out, errors
    assert status == 0, errors
    summary = Summary.load(run := tmp_path / "march-extended")
    assert (summary.against, summary.unscored) == (EARLIER, ["calls", "clinic"])
    assert f"Model: {run / 'best'}" in out and "`calls`, `clinic`" in (run / "best" / "README.md").read_text()
    for trial in TrialLog(run / "study.db").trials:
        for module in trial.candidate.recipe.modules.values():
            assert (module.models[0].model, module.models[0].parameters) == (EARLIER, {"weight": 1, "emphasis": 2})
            assert (module.merge_method, module.parameters["lambda"]) == ("regmean", 1)

    # Adding to a regmean gives the regmean of all three, but for the ridge and, among directions, their rounding.
    together = study(family, work, baselines=["base"])
    together["models"]["radio"] = work / "exp" / "radio"
    together["domains"]["radio"] = {"dev": work / "data" / "radio" / "dev.jsonl", "language": "fr"}
    together["search"] |= {"directions": directions, "trials": 1}
    evomerge.search(together, tmp_path / "all")
    [added], [whole] = (evomerge.export(one, tmp_path / f"of {one.name}", trial=0) for one in (run, tmp_path / "all"))
    base, earlier, added, whole = (
        weights(one)[LAYER] for one in (family / "base", tmp_path / "march/best", added, whole)
    )
    assert (added - whole).norm() < min(0.2 * (whole - base).norm(), 0.4 * (earlier - whole).norm())


@pytest.mark.slow
def test_an_extension_resumes_is_extended_and_guards_an_old_domain(first, family, work, tmp_path):
    data = {"radio": work / "data" / "radio", "calls": work / "data" / "calls"}
    arguments = work / "first", [work / "exp" / "radio"], data, tmp_path / "april"
    summary = evomerge.extend(*arguments, language="fr", trials=1, pool="ray")
    assert evomerge.extend(*arguments, language="fr", trials=1) == summary
    assert [check.part for check in summary.decision.checks] == [None, "calls"] and summary.unscored == ["clinic"]
    assert summary.sizes["dev"]["calls"].utterances == first.sizes["dev"]["calls"].utterances == 3

    evomerge.extend(
        work / "first", [work / "exp" / "radio"], [data["radio"]], tmp_path / "may", language="fr", trials=1
    )
    june = evomerge.extend(
        tmp_path / "may", {"clinic": family / "a"}, [work / "data" / "clinic"], language="fr", trials=1
    )
    kept = json.loads((tmp_path / "may-extended" / "run.json").read_text())
    assert kept["emphases"] == {EARLIER: 3} and june.unscored == ["calls", "radio"]
    assert len(Statistics(tmp_path / "may-extended" / kept["calibrations"][EARLIER]["statistics"]).origin.clips) == 9


def test_an_old_domain_is_scored_as_it_was_and_its_test_set_has_a_say_in_the_decision(first, work, tmp_path):
    data = {"radio": work / "data" / "radio", "calls": work / "data" / "calls" / "test.jsonl"}
    summary = evomerge.extend(work / "first", [work / "exp" / "radio"], data, tmp_path / "a", language="it", trials=1)
    assert summary.baselines[EARLIER].test.domains["calls"] == first.best.test.domains["calls"]
    later = EarlierRun(tmp_path / "a")
    assert {name: own["language"] for name, own in later.domains.items()} == {
        "calls": "fr",
        "clinic": "fr",
        "radio": "it",
    }
    assert [(check.part, check.limit) for check in summary.decision.checks] == [(None, None), ("calls", 0.01)]


def test_the_earlier_winner_stays_if_nothing_beats_it_even_where_the_base_is_better(first, family, work, tmp_path):
    clips = [row["audio_filepath"] for row in rows(work / "data" / "radio" / "dev.jsonl")]
    evomerge.transcribe(family / "base", clips, tmp_path / "plain" / "dev.jsonl", **DECODING)
    content = study(family, work, models={"march": work / "first", "calls": work / "exp" / "calls"})
    guard = {"dev": tmp_path / "own.jsonl", "language": "fr", "weight": 0, "max_regression": 0}
    clips = [row["audio_filepath"] for row in rows(work / "data" / "radio" / "test.jsonl")]
    evomerge.transcribe(first.model_path, clips, guard["dev"], **DECODING)
    content["domains"] = {"calls": {"dev": tmp_path / "plain" / "dev.jsonl", "language": "fr"}, "march": guard}
    summary = evomerge.search(content, tmp_path / "run", trials=1)
    assert summary.baselines["base"].dev.mean == 0 < summary.best.dev.mean
    assert (summary.best.trial, summary.decision.reason) == (None, "the winner is the same model as march.")
    assert same_files(summary.model_path, first.model_path)
    with pytest.raises(InputError, match=f"Add to {work / 'first'} instead"):
        EarlierRun(tmp_path / "run")


def test_a_run_that_cannot_be_added_to_is_refused_before_any_work(first, family, work, tmp_path):
    run = shutil.copytree(work / "first", tmp_path / "run")
    new = [work / "exp" / "radio"], [work / "data" / "radio"]
    for arguments, options, message in [
        ((work / "exp", *new), {}, "is not a run folder"),
        ((run, *new), {"base": family / "a"}, "has another base|was trained on"),
        ((run, *new, run), {}, "this search would replace it"),
        ((run, new[0], [work / "data" / "calls"]), {}, "no dev set of a new domain"),
    ]:
        with pytest.raises(InputError, match=message):
            evomerge.extend(*arguments, language="fr", **options)
    soup = study(family, work, models={"march": run, "radio": work / "exp" / "radio"}, space={"methods": ["linear"]})
    with pytest.raises(InputError, match="only regmean protects"):
        evomerge.search(soup, tmp_path / "soup")
    shutil.rmtree(run / "statistics")
    with pytest.raises(InputError, match="has the statistics of calls, is missing"):
        evomerge.extend(run, *new, language="fr")
    shutil.copyfile(family / "a" / "model.safetensors", run / "best" / "model.safetensors")
    with pytest.raises(InputError, match="other weights than the run's winner"):
        evomerge.extend(run, *new, language="fr")
    assert [folder.name for folder in tmp_path.iterdir()] == ["run"]
