"""A search that starts from regmean, and what can be rebuilt from it."""

import json
import shutil
import signal
from pathlib import Path

import pytest

import evomerge
from evomerge import InputError
from evomerge.searching.trials import TrialLog
from evomerge.speech.formats import read_data
from evomerge.study.objective import GuardVerdict
from tiny import edit_json, edited, same_files, save_clips, stock_transcripts

TRIALS = 13


@pytest.fixture(scope="module")
def finished(family, study, tmp_path_factory):
    """`fr` is calibrated on its domain's dev audio, `b` on unlabelled clips, the base on the guard's, and `c` not."""
    folder = tmp_path_factory.mktemp("calibrated")
    manifest = save_clips(folder / "unlabelled.jsonl", [""] * 3, seed=9)
    manifest.write_text(manifest.read_text().replace(', "text": ""', ""))
    models = f"  b: {{path: {family}/b, calibration: unlabelled.jsonl}}\n  c: {family}/c\n"
    text = study.read_text().replace("  a:", "  fr:").replace(f"  b: {family}/b\n", models)
    text = text.replace("weight: 2", "max_regression: 0.9") + f"baselines: [regmean, {{joint: {family}/c}}]\nkeep: []\n"
    (folder / "study.yaml").write_text(text)
    return folder / "run", evomerge.search(folder / "study.yaml", folder / "run", trials=TRIALS)


@pytest.fixture
def exported(finished, tmp_path):
    """Trial 0's folder and recipe, from a copy of the run whose statistics are then deleted."""
    run = shutil.copytree(finished[0], tmp_path / "run")
    [model] = evomerge.export(run, tmp_path / "exported", trial=0)
    shutil.rmtree(run / "statistics")
    return model, model.with_suffix(".yaml")


def test_regmean_is_the_first_trial_and_the_run_names_the_model_without_audio(finished):
    run, summary = finished
    first = TrialLog(run / "study.db").trials[0].candidate
    assert first.label == "regmean"
    assert first.fingerprint[:16] in summary.baselines["regmean"].dev.utterances
    assert list(json.loads((run / "run.json").read_text())["calibrations"]) == ["fr", "b", "base"]
    assert any(note.startswith("No calibration audio for c: ") for note in summary.notes)


def test_only_the_baselines_asked_for_are_scored_and_any_checkpoint_can_be_one(finished, family, study):
    baselines = finished[1].baselines
    assert list(baselines) == ["base", "regmean", "joint"]
    alone = evomerge.evaluate(family / "c", study.parent / "f-test.jsonl", language="fr", max_new_tokens=5)
    assert baselines["joint"].test.domains["fr"] == alone.mean


def test_a_refitted_winner_is_rebuilt_after_a_move_from_the_runs_own_files(finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    [stored] = [run / finalist.dev.utterances for finalist in finished[1].finalists if finalist.refitted]
    rows = map(json.loads, stored.read_text().splitlines())
    stored.write_text("".join(json.dumps({**row, "hypothesis": row["reference"]}) + "\n" for row in rows))

    def stop_once_exported(progress):
        if progress.activity == "exporting the winner":
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(evomerge.SearchInterrupted) as ending:
        evomerge.search(finished[0].parent / "study.yaml", run, trials=TRIALS, on_progress=stop_once_exported)
    assert ending.value.summary.best.refitted
    run = run.rename(tmp_path / "moved")
    assert Path(evomerge.Recipe.load(run / "best.yaml").refit.corrections).is_relative_to(run)
    assert same_files(evomerge.merge(run / "best.yaml", tmp_path / "out"), run / "best")


def test_a_resumption_that_is_cut_short_leaves_a_refitted_winner_in_place(finished, tmp_path):
    run, study = shutil.copytree(finished[0], tmp_path / "run"), finished[0].parent / "study.yaml"
    [stored] = [run / finalist.dev.utterances for finalist in finished[1].finalists if finalist.refitted]
    rows = map(json.loads, stored.read_text().splitlines())
    stored.write_text("".join(json.dumps({**row, "hypothesis": row["reference"]}) + "\n" for row in rows))
    assert evomerge.search(study, run, trials=TRIALS).best.refitted
    winner = shutil.copytree(run / "best", tmp_path / "winner")

    pressed = []

    def press_once(_):
        if not pressed:
            pressed.append(signal.raise_signal(signal.SIGINT))

    with pytest.raises(evomerge.SearchInterrupted):
        evomerge.search(study, run, trials=TRIALS, on_progress=press_once)
    assert same_files(run / "best", winner)
    [refit] = json.loads((run / "run.json").read_text())["refits"].values()
    content = (run / refit["corrections"]).read_bytes()
    (run / refit["corrections"]).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(evomerge.InputError, match="is not the file that this run's trials used"):
        evomerge.search(study, run, trials=TRIALS)
    assert same_files(run / "best", winner)


def test_the_best_trial_is_refitted_by_the_models_that_have_audio(finished, tmp_path, monkeypatch):
    run, summary = finished
    [place] = [place for place, finalist in enumerate(summary.finalists) if finalist.refitted]
    model = evomerge.export(run, tmp_path / "top", top=9)[place]
    assert model.name == f"trial-{summary.finalists[place].trial}-refitted"
    recipe = evomerge.Recipe.load(model.with_suffix(".yaml"))
    merged = {Path(entry.model).name for module in recipe.modules.values() for entry in module.models}
    assert {Path(teacher.model).name for teacher in recipe.refit.teachers} == merged - {"c"} | {"base"}
    dev = Path(recipe.refit.teachers[0].audio[0].path)
    rows = [json.loads(line) for line in (run / summary.finalists[place].dev.utterances).read_text().splitlines()]
    judged = {row["id"]: row["hypothesis"] for row in rows if row["domain"] == "fr"}
    heard = {one.id for one in read_data(recipe.refit.teachers[0].audio[0])}
    stock = {one.id: text for one, text in zip(read_data(dev), stock_transcripts(model, dev, "fr", 5), strict=True)}
    assert (len(heard), len(judged)) == (2, 3)
    assert judged == {name: text for name, text in stock.items() if name not in heard}

    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")
    from_audio = recipe.with_refit(recipe.refit.model_copy(update={"corrections": "gone.safetensors"}))
    assert same_files(evomerge.merge(from_audio, tmp_path / "out"), model)


def test_a_refit_that_there_is_no_time_for_is_offered(finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    edit_json(run / "run.json", refits={}, refitted_finalists={}, seconds=0, seconds_per_utterance=60)
    study = finished[0].parent / "study.yaml"
    summary = evomerge.search(study, run, trials=TRIALS, minutes=15)
    assert not any(finalist.refitted for finalist in summary.finalists)
    minutes = int(summary.notes[-1].removesuffix(".").rpartition("--minutes ")[2])
    assert any(finalist.refitted for finalist in evomerge.search(study, run, trials=TRIALS, minutes=minutes).finalists)


@pytest.mark.slow
def test_a_refit_whose_guard_is_in_doubt_is_scored_before_a_retreat_can_replace_it(finished, tmp_path, monkeypatch):
    def guards(self, candidate, *_):
        exceeded = [] if candidate == self.base else list(self.objective.guards)
        return GuardVerdict(exceeded, exceeded)

    def promote(self, number, candidate, proxy, lead, refitted=False):
        if refitted:
            trials_before.append(len(TrialLog(tmp_path / "study.db").trials))
        return False

    trials_before = []
    monkeypatch.setattr("evomerge.scoring.results.Results.guards", guards)
    monkeypatch.setattr("evomerge.searching.finalists.FinalistSelector.promote", promote)
    study = finished[0].with_name("regmean.yaml")
    study.write_text(study.with_name("study.yaml").read_text() + "space: {methods: [regmean]}\n")
    evomerge.search(study, tmp_path, trials=TRIALS, pool="local")
    labels = [trial.candidate.label for trial in TrialLog(tmp_path / "study.db").trials]
    assert trials_before[0] == labels.index("nearer to the base")


def test_the_audio_alone_gives_the_same_bits(exported, tmp_path, monkeypatch):
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")
    model, recipe = exported
    assert same_files(evomerge.merge(recipe, tmp_path / "out"), model)


def test_statistics_other_than_the_pinned_ones_are_refused(exported, tmp_path):
    recipe = evomerge.Recipe.load(exported[1]).recalibrated(lambda _, given, __: given.model_copy(update={"clips": 1}))
    with pytest.raises(InputError, match="not those that its `sha256` pins"):
        evomerge.merge(recipe, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_export_with_statistics_needs_neither_the_run_nor_the_audio(finished, tmp_path, monkeypatch):
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")
    run = shutil.copytree(finished[0], tmp_path / "run")
    evomerge.export(run, tmp_path / "exported", top=9, statistics=True)
    shutil.rmtree(run)
    [recipe] = (tmp_path / "exported").rename(tmp_path / "sent").glob("*-refitted.yaml")
    recipe.write_text(recipe.read_text().replace(".jsonl", ".gone"))
    assert same_files(evomerge.merge(recipe, tmp_path / "out"), recipe.with_suffix(""))


def test_a_run_with_another_seed_finds_statistics_baselines_and_the_pace_in_the_cache(finished, tmp_path, monkeypatch):
    run, first = finished
    study = edited(run.parent / "study.yaml", tmp_path, "sample: 4", "sample: 4, refit: false")
    shutil.copytree(run.parent, tmp_path, ignore=shutil.ignore_patterns("run", "study.yaml"), dirs_exist_ok=True)
    monkeypatch.setattr("evomerge.workers.local_pool.LocalPool.wait", lambda _: pytest.fail("work was done twice"))
    seen = []
    second = evomerge.search(study, tmp_path / "run", trials=1, seed=5, on_progress=seen.append)
    assert seen[-1].final_seconds is not None
    for name, result in first.baselines.items():
        assert second.baselines[name].test.domains == result.test.domains


def test_a_trial_after_the_refit_is_rebuilt_from_a_moved_run_and_from_the_audio_alone(finished, tmp_path, monkeypatch):
    run = shutil.copytree(finished[0], tmp_path / "moved")
    trial = TrialLog(run / "study.db").trials[-1]
    assert Path(trial.candidate.recipe.refit.corrections).is_relative_to(run)
    [model] = evomerge.export(run, tmp_path / "exported", trial=trial.number)
    assert str(tmp_path) not in (model / "evomerge.json").read_text() + (model / "README.md").read_text()
    shutil.rmtree(run)
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")
    assert same_files(evomerge.merge(model.with_suffix(".yaml"), tmp_path / "out"), model)


@pytest.mark.slow
def test_a_run_that_is_extended_past_its_refit_has_the_trials_of_an_unbroken_one(finished, tmp_path):
    study = finished[0].parent / "study.yaml"
    for trials in (3, TRIALS):
        evomerge.search(study, tmp_path, trials=trials)
    ours, theirs = (
        [(t.point, t.outcome) for t in TrialLog(run / "study.db").trials] for run in (tmp_path, finished[0])
    )
    assert ours == theirs
