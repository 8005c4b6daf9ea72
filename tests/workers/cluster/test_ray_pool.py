"""A search on Ray's actors is the search of the local pool."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

import evomerge
from evomerge.workers.cluster.ray_pool import RayPool
from experiments.faults.outcome import Outcome
from sleepy import sleepy
from tiny import same_files

TRIALS = 30


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """With a finished run on the local pool beside it."""
    with sleepy(tmp_path_factory.mktemp("pools")) as save:
        file = save("study")
        evomerge.search(file, file.parent / "local", trials=TRIALS, pool="local")
        yield file


@pytest.fixture(autouse=True)
def no_cache(monkeypatch):
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")


def test_by_default_actors_decode_and_though_they_work_ahead_the_search_is_the_same(study, tmp_path, monkeypatch):
    def begin(pool, job):
        were_due.append(job.is_due)
        return really_begin(pool, job)

    were_due = []
    really_begin = RayPool._begin
    monkeypatch.setattr(RayPool, "_begin", begin)
    monkeypatch.setattr("evomerge.scoring.scorer._FEW_WORKERS", 1)  # They work ahead, as many would.
    log = study.with_name("sleeps")
    log.unlink()
    evomerge.search(study, tmp_path, trials=TRIALS, workers=2)
    decoders = {int(line.split()[0]) for line in log.read_text().splitlines()}
    assert len(decoders) == 2
    assert os.getpid() not in decoders
    assert not all(were_due)
    assert Outcome.of(tmp_path) == Outcome.of(study.parent / "local")


@pytest.mark.slow
def test_ctrl_c_and_an_extension_end_like_an_unbroken_run(study, tmp_path):
    run = tmp_path / "run"
    command = [sys.executable, "-m", "evomerge", "search", study, "--out", run, "--trials", "900", "--workers", "1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        next(line for line in process.stderr if re.search(r"\] [3-9] of 900", line))
        os.killpg(process.pid, signal.SIGINT)  # The whole group, as a terminal does.
        out, err = process.communicate(timeout=120)
    assert process.returncode == 130
    assert "winner" in out
    assert "the same command resumes" in err
    assert "Traceback" not in err
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["complete"], summary["best"]["test"]) == (False, None)
    assert same_files(evomerge.merge(run / "best.yaml", tmp_path / "rebuilt"), run / "best")

    evomerge.search(study, run, trials=TRIALS, pool="local")
    assert Outcome.of(run) == Outcome.of(study.parent / "local")
