"""Searches whose workers fail. Candidates are counted as they are first loaded: trial 0, the base, trial 1…"""

import json
import time
from itertools import pairwise
from statistics import median
from types import SimpleNamespace

import psutil
import pytest

import evomerge
from tiny import ROOT, edited


@pytest.fixture
def faulty_study(study, tmp_path, monkeypatch):
    """Installs the plug-in, and returns a function that sets its faults and gives a study that uses it."""
    package = tmp_path / "faulty-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[evomerge.evaluators]\nfaulty = faulty:Faulty\n")
    (tmp_path / "seen").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")
    monkeypatch.setenv("FAULTS", str(tmp_path))

    def with_faults(faults):
        (tmp_path / "faults.json").write_text(json.dumps(faults))
        return edited(study, tmp_path, "evaluator: {", "evaluator: {kind: faulty, ")

    return with_faults


@pytest.mark.slow
def test_failures_are_recorded_and_the_search_goes_on_in_flat_memory(faulty_study, tmp_path):
    study = faulty_study({0: "die once", 3: "raise", **dict.fromkeys(range(6, 18), "raise")})
    with pytest.raises(evomerge.RunError, match="of a generation failed, the last with ValueError: no use"):
        evomerge.search(study, tmp_path / "run", trials=63, workers=1)
    assert (tmp_path / "run" / "best.yaml").exists()

    memory = {}

    def watch(progress):
        if progress.trials >= 20 and progress.trials not in memory:
            actors = [child for child in psutil.Process().children(recursive=True) if "Worker" in child.name()]
            memory[progress.trials] = sum(process.memory_info().rss for process in (psutil.Process(), *actors))

    summary = evomerge.search(study, tmp_path / "run", trials=63, workers=1, on_progress=watch)
    assert (summary.complete, summary.trials) == (True, 50)
    assert [(f.trial, f.reason) for f in summary.failures] == [(n, "ValueError: no use") for n in (2, *range(6, 18))]
    # Keeping each candidate's weights would add 3.4 MB a trial. A method's first use loads its kernel, once.
    assert median((memory[later] - memory[at]) / (later - at) for at, later in pairwise(memory)) < 1.7e6


@pytest.mark.slow
def test_a_worker_that_hangs_or_runs_out_of_memory_is_replaced_and_no_trial_fails(faulty_study, tmp_path, monkeypatch):
    def allowed(*_):
        """Only the stuck batch runs out of time, however slow the machine."""
        stuck = len((tmp_path / "seen").read_text().split()) == 3 and not hung
        hung.extend([True] * stuck)
        return 0 if stuck else 600

    hung = []
    monkeypatch.setattr("evomerge.workers.retries.Timeouts.seconds_for", allowed)
    summary = evomerge.search(faulty_study({2: "hang once", 3: "one at a time"}), tmp_path / "run", trials=4, workers=1)
    assert (summary.trials, summary.failures, hung) == (4, [], [True])
    sizes = list(map(int, (tmp_path / "batches").read_text().split()))
    assert max(sizes) > 1 == max(sizes[-20:])


@pytest.mark.slow
def test_a_stuck_candidate_holds_up_neither_the_other_worker_nor_the_deadline(faulty_study, tmp_path, monkeypatch):
    skipped = 0
    monkeypatch.setattr("evomerge.searching.budget.time", SimpleNamespace(monotonic=lambda: time.monotonic() + skipped))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # Too long a path for Ray's sockets.

    def watch(progress):
        nonlocal skipped
        assert skipped or progress.seconds < 300, "the rest of the round is waiting for the stuck candidate"
        if len((tmp_path / "seen").read_text().split()) == 10:  # The base, five starts and four more.
            skipped = 3600

    summary = evomerge.search(faulty_study({6: "hang"}), tmp_path / "run", minutes=60, workers=2, on_progress=watch)
    assert summary.complete
    assert summary.trials in (6, 7)  # Trial 5 repeats a start, and the workers load the next two at the same moment.
    assert 3600 < summary.seconds < 3900
