"""Searches whose workers fail. Candidates are counted as they are first loaded: trial 0, the base, trial 1…"""

import json
import time
from types import SimpleNamespace

import pytest

import evomerge
from sleepy import PLAIN, sleepy


@pytest.fixture
def faulty_study(tmp_path, monkeypatch):
    """Installs the plug-in, and yields a function that sets its faults and gives a study that uses it."""
    package = tmp_path / "faulty-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[evomerge.evaluators]\nfaulty = faulty:Faulty\n")
    (tmp_path / "seen").touch()
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")

    def with_faults(faults, batch_size=64):
        (tmp_path / "faults.json").write_text(json.dumps(faults))
        decoding = save.evaluator["decoding"] | {"batch_size": batch_size}
        models = {"m0": "0.safetensors", "m1": "1.safetensors"}
        domains = {name: save.domains[name] for name in ("d0", "d1")}
        evaluator = {"kind": "faulty", "decoding": decoding}
        return save("faulty", models=models, domains=domains, evaluator=evaluator, space=PLAIN)

    with sleepy(tmp_path) as save:
        yield with_faults


def test_failures_are_recorded_and_the_search_goes_on(faulty_study, tmp_path):
    study = faulty_study({3: "raise", **dict.fromkeys(range(6, 18), "raise")})
    with pytest.raises(evomerge.RunError, match="of a generation failed, the last with ValueError: no use"):
        evomerge.search(study, tmp_path / "run", trials=30, pool="local")
    assert (tmp_path / "run" / "best.yaml").exists()

    summary = evomerge.search(study, tmp_path / "run", trials=30, pool="local")
    assert (summary.complete, summary.trials) == (True, 17)
    assert [(f.trial, f.reason) for f in summary.failures] == [(n, "ValueError: no use") for n in (2, *range(7, 19))]


@pytest.mark.slow
def test_a_worker_that_dies_hangs_or_lacks_memory_is_replaced_and_no_trial_fails(faulty_study, tmp_path, monkeypatch):
    def allowed(*_):
        """Only the stuck batch runs out of time, however slow the machine."""
        stuck = len((tmp_path / "seen").read_text().split()) == 3 and not hung
        hung.extend([True] * stuck)
        return 0 if stuck else 600

    hung = []
    monkeypatch.setattr("evomerge.workers.retries.Timeouts.seconds_for", allowed)
    study = faulty_study({0: "die once", 2: "hang once", 3: "one at a time"}, batch_size=2)
    summary = evomerge.search(study, tmp_path / "run", trials=4, workers=1)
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
        assert skipped or progress.seconds < 150, "the rest of the round is waiting for the stuck candidate"
        if len((tmp_path / "seen").read_text().split()) >= 10:  # The base, five starts and four more.
            skipped = 3600

    summary = evomerge.search(faulty_study({6: "hang"}), tmp_path / "run", minutes=60, workers=2, on_progress=watch)
    assert summary.complete
    assert summary.trials in (7, 8)  # Trials 5 and 6 repeat starts, and the workers load the next two at once.
    assert 3600 < summary.seconds < 3900
