"""Whole searches on small Whispers."""

import json
import re
import shutil
import signal
from collections import defaultdict
from itertools import pairwise
from statistics import median

import jiwer
import psutil
import pytest
import torch
from filelock import FileLock

import evomerge
from evomerge import InputError
from evomerge.evaluation.normalizers import plain
from evomerge.searching.trials import TrialLog
from evomerge_search_spaces.per_module import PerModuleSpace
from tiny import edit_json, edited, record, same_files, stock_transcripts, weights

TRIALS = 22  # Six starts, the probes, one generation, and part of a second.


@pytest.fixture(scope="module")
def finished(study, tmp_path_factory):
    """The run folder of an unbroken search, its summary, and what was seen while it ran."""
    run, seen = tmp_path_factory.mktemp("finished") / "run", defaultdict(list)

    def watch(progress):
        if not seen["progress"] or progress.trials != seen["progress"][-1].trials or progress.winner_fixed:
            seen["progress"].append(progress)
            seen["memory"].append((progress.trials, psutil.Process().memory_info().rss))
        if not progress.winner_fixed:
            seen["files"] += [str(file.relative_to(run)) for file in run.rglob("*")]

    return run, evomerge.search(study, run, trials=TRIALS, on_progress=watch), seen


def test_the_summary_has_the_winner_and_every_baseline(finished):
    run, summary, _ = finished
    stored = json.loads((run / "summary.json").read_text())
    assert stored == summary.model_dump()
    assert (stored["format"], stored["trials"], stored["complete"]) == (1, TRIALS, True)
    assert list(stored["baselines"]) == ["base", "a", "b", "soup", "ties"]
    for result in (summary.best, *summary.baselines.values()):
        for split in (result.dev, result.test):
            assert split.mean == pytest.approx((split.domains["fr"] + 2 * split.domains["it"]) / 3)
    assert summary.best.dev.mean < summary.baselines["base"].dev.mean
    assert summary.best.dev.mean <= min(summary.baselines[name].dev.mean for name in ("soup", "ties"))
    assert any(note.startswith("No model has calibration audio") for note in summary.notes)
    assert summary.best_parents["dev"].domains == {"fr": 0, "it": 0}


def test_the_first_trials_are_the_simple_merges(finished):
    run, summary, _ = finished
    trials = TrialLog(run / "study.db").trials
    assert [t.candidate.label for t in trials[:5]] == ["regmean", "soup", "ties", "task arithmetic", "a alone"]
    for trial in trials[1:3]:
        assert trial.candidate.fingerprint[:16] in summary.baselines[trial.candidate.label].dev.utterances


def test_stock_transformers_reproduces_the_figures_from_the_export(finished, study):
    run, summary, _ = finished
    rows = [json.loads(line) for line in (run / summary.best.test.utterances).read_text().splitlines()]
    for domain in ("fr", "it"):
        heard = stock_transcripts(run / "best", study.parent / f"{domain[0]}-test.jsonl", domain, 5)
        own = [row for row in rows if row["domain"] == domain]
        assert [row["hypothesis"] for row in own] == heard
        references = [plain(row["reference"]) for row in own]
        assert summary.best.test.domains[domain] == pytest.approx(jiwer.wer(references, list(map(plain, heard))))


def test_the_recipe_rebuilds_the_winner_bit_for_bit_from_anywhere(finished, tmp_path, monkeypatch, cli):
    run, _, _ = finished
    monkeypatch.chdir(tmp_path)
    assert cli("merge", shutil.copy(run / "best.yaml", "."), "out")[0] == 0
    assert same_files(tmp_path / "out", run / "best")
    ours, theirs = record(tmp_path / "out"), record(run / "best")
    assert {key for key in theirs if ours[key] != theirs[key]} == {"written", "seal"}  # Only one card has scores.


def test_only_the_leader_is_written_and_no_test_set_decoded_before_the_winner_is_fixed(finished):
    files = finished[2]["files"]
    assert any(name.endswith(".dev.jsonl") for name in files)
    assert {name for name in files if name.endswith((".test.jsonl", ".safetensors"))} == {"best/model.safetensors"}


def test_memory_stays_flat(finished):
    """Keeping each candidate's weights would add 3.4 MB a trial. A method's first use loads its kernel, once."""
    memory = {trials: size for trials, size in finished[2]["memory"] if 5 <= trials < TRIALS}
    assert median((memory[later] - memory[at]) / (later - at) for at, later in pairwise(memory)) < 1.7e6


def test_progress_counts_trials_and_foresees_the_final_scoring(finished):
    _, summary, seen = finished
    midway, last = next(p for p in seen["progress"] if p.trials >= 6), seen["progress"][-1]
    assert midway.seconds_left > 0
    assert next(p for p in seen["progress"] if p.trials).estimate is not None
    assert midway.final_seconds > 0
    assert (last.trials, last.base, last.best) == (TRIALS, summary.baselines["base"].dev.mean, summary.best.dev.mean)


def test_a_finished_run_prints_its_results_again_after_a_move(finished, study, tmp_path, cli):
    run = shutil.copytree(finished[0], tmp_path / "a ?run%20")
    (run / "best" / "README.md").write_text("My own card.")
    status, out, _ = cli("search", study, "--out", run, "--trials", TRIALS)
    assert status == 0
    assert (run / "best" / "README.md").read_text() == "My own card."
    assert (run / "summary.json").read_text() == (finished[0] / "summary.json").read_text()
    summary = finished[1]
    assert out.splitlines()[0].endswith(summary.decision.reason)
    rates = [f"{100 * model.test.mean:.1f}" for model in (summary.baselines["base"], summary.best)]
    assert ["mean", *rates] in [line.split()[:3] for line in out.splitlines()]


def test_files_added_to_an_earlier_winner_are_kept(finished, study, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    (run / "best" / "README.md").write_text("My own card.")
    edit_json(run / "run.json", exported="another recipe")
    evomerge.search(study, run, trials=TRIALS)
    assert (run / "best.earlier-1" / "README.md").read_text() == "My own card."
    assert same_files(run / "best", finished[0] / "best")


def test_no_trial_starts_without_the_time_to_make_it_a_finalist(finished, study, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    edit_json(run / "run.json", seconds=0, seconds_per_utterance=60)  # Ten minutes for all of dev.
    assert evomerge.search(study, run, minutes=8).trials == TRIALS


def test_each_exported_model_has_a_card_with_its_own_scores(finished, tmp_path):
    run, summary, _ = finished

    def means(model):
        return re.findall(r"This model.* (\S+) \|\n", (model / "README.md").read_text())

    assert means(run / "best") == [f"{100 * split.mean:.1f}" for split in (summary.best.test, summary.best.dev)]
    winner, second = evomerge.export(run, tmp_path, top=2)
    assert (winner / "README.md").read_text() == (run / "best" / "README.md").read_text()
    assert means(second) == [f"{100 * summary.finalists[1].dev.mean:.1f}"]


def test_export_writes_any_trial_or_the_top_finalists(finished, tmp_path):
    run, summary, _ = finished
    top = evomerge.export(run, tmp_path, top=2)
    assert [model.name for model in top] == [f"trial-{finalist.trial}" for finalist in summary.finalists[:2]]
    assert same_files(top[0], run / "best")
    assert record(top[0]) == record(run / "best")
    [other] = evomerge.export(run, tmp_path / "other", trial=TRIALS - 1)
    assert same_files(other, evomerge.merge(other.with_suffix(".yaml"), tmp_path / "rebuilt"))
    with pytest.raises(InputError, match="no trial 99"):
        evomerge.export(run, tmp_path, trial=99)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("/b\n", "/c\n", "models.b"),
        ("weight: 2", "weight: 3", "domains.it.weight"),
        ("seed: 0", "seed: 1", "search.seed"),
    ],
)
def test_another_study_in_the_same_folder_is_refused(old, new, named, finished, study, tmp_path):
    with pytest.raises(InputError, match=f"other settings or files: {named}"):
        evomerge.search(edited(study, tmp_path, old, new), finished[0])


def test_a_second_search_in_the_same_folder_is_refused(finished, study):
    with FileLock(finished[0] / ".lock"), pytest.raises(InputError, match="another search is running"):
        evomerge.search(study, finished[0])


def test_broken_candidates_are_discarded_but_for_the_first_trial(study, tmp_path, monkeypatch):
    sound = PerModuleSpace.recipe

    def blown_up(space, point):
        content = sound(space, point).content()
        if (encoder := content["modules"]["encoder"])["merge_method"] in ("regmean", "linear"):
            encoder["parameters"] = {"normalize": False} if encoder["merge_method"] == "linear" else {}
            for model in encoder["models"]:
                model["parameters"]["weight"] = 100
        return evomerge.Recipe.parse(content)

    monkeypatch.setattr(PerModuleSpace, "recipe", blown_up)
    summary = evomerge.search(study, tmp_path / "run", trials=3, workers=1)
    [failure] = summary.failures
    assert (summary.complete, summary.trials, failure.trial) == (True, 2, 1)
    assert failure.reason.startswith("discarded before decoding: model.encoder.")


def test_ctrl_c_before_the_base_is_scored_exports_the_first_trial(study, tmp_path, monkeypatch):
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")
    pressed = []

    def press_once(progress):
        if "the base" in progress.activity and not pressed:
            pressed.append(signal.raise_signal(signal.SIGINT))

    with pytest.raises(evomerge.SearchInterrupted) as interruption:
        evomerge.search(study, tmp_path / "run", workers=1, on_progress=press_once)
    summary = interruption.value.summary
    assert (summary.best.trial, summary.baselines["base"].dev) == (0, None)
    assert summary.best.dev.mean > 0
    assert same_files(evomerge.merge(tmp_path / "run" / "best.yaml", tmp_path / "rebuilt"), tmp_path / "run" / "best")


def test_the_base_wins_if_every_merge_breaks_a_guard_and_time_bounds_the_search(family, study, tmp_path, cli):
    # The base is the guard's perfect expert, and the only parent is the other domain's.
    text = study.read_text().replace("/base\n", "/b\n").replace(f"  b: {family}/b\n", "")
    space = "space: {methods: [linear]}\n"
    (tmp_path / "study.yaml").write_text(text.replace("weight: 2", "weight: 0, max_regression: 0") + space)
    status, out, _ = cli("search", tmp_path / "study.yaml", "--out", tmp_path / "run", "--minutes", 0.001)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    [finalist] = summary["finalists"]
    assert (status, summary["trials"], summary["best"]["trial"]) == (0, 1, None)
    assert finalist["dev"]["mean"] < summary["best"]["dev"]["mean"]
    assert finalist["dev"]["broken_guards"] == ["it"]
    assert "No merge was clearly better than the base" in out
    torch.testing.assert_close(weights(tmp_path / "run" / "best"), weights(family / "b"), rtol=0, atol=0)
