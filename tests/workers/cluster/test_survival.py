"""The fault benchmarks, in short: whatever befalls a search, it ends as the unbroken one does."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from random import Random

import psutil
import pytest

import evomerge
from evomerge import InputError
from evomerge.files import hash_file
from experiments.cluster import sleeper
from experiments.cluster.loopback import Cluster, can_mount
from experiments.faults.kills import Search, broken_run, moments, survivors
from experiments.faults.outcome import Outcome
from experiments.faults.small_study import write_study
from tiny import ROOT

needs_mounts = pytest.mark.skipif(not can_mount(), reason="it cannot mount file systems in a namespace of its own")

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The study, its run folder, and the states that it went through. It ran on the local pool."""
    study = write_study(folder := tmp_path_factory.mktemp("survival"), trials=14, workers=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVOMERGE_POOL", "local")
        states = Search(study, folder / "run").finish()
    assert {"calibrating", "racing", "refitting"} <= {activity.split()[0] for _, activity in states}
    return study, folder / "run", states


def test_sigterm_and_random_kills_lose_nothing_and_leave_nothing(unbroken, tmp_path):
    study, run, states = unbroken
    search, random = Search(study, tmp_path), Random(0)
    next(state for state in search.states() if state[0] >= 2)
    processes = [psutil.Process(search.process.pid), *search.children()]
    for process in processes:  # As a job scheduler does.
        process.send_signal(signal.SIGTERM)
    list(search.states())
    assert (search.process.wait(), survivors(processes, 2)) == (130, [])
    assert "The best so far is exported" in search.lines[-1]

    racing = [place for place, state in enumerate(states) if state[1] == "racing" and state[0] > 5]
    first, second = (racing[0] + n for n in moments(states[racing[0] : racing[-1]], 2, random))
    (tmp_path / "best").rename(scratch := tmp_path / "old")  # As a kill in the middle of an export leaves it.
    (tmp_path / ".best.a1b2c3d4").mkdir()
    scratch.rename(tmp_path / ".best.a1b2c3d4" / "old")
    report = broken_run(study, tmp_path, states, [(first, "actor"), (second, "driver")], None, random)
    assert [kill["victim"] for kill in report["kills"]] == ["actor", "driver"]
    assert (report["lost trials"], report["processes left"]) == (0, 0)
    assert Outcome.of(tmp_path) == Outcome.of(run)
    assert sorted(path.name for path in tmp_path.rglob(".*")) == [".lock", ".written.json"]


@needs_mounts
def test_nodes_that_share_no_files_with_the_driver_come_and_go(unbroken, tmp_path):
    study, run, _ = unbroken
    with Cluster(hidden=[study.parent, tmp_path]) as cluster:
        search, first, caches = Search(study, tmp_path / "run", cluster), None, []
        for trials, activity in search.states():
            if not first and "waiting for workers" in search.lines[-1]:
                cluster.add(gigabytes=0.3)
                first = cluster.add()
            if trials >= 1 and activity == "racing" and first in cluster.nodes:
                [tree] = first.glob("cache/searches/tree-*")
                sent = Path(f"{tree}{study.parent}", "a", "model.safetensors")
                assert hash_file(sent) == hash_file(study.parent / "a" / "model.safetensors")
                cluster.kill(first)
                second = cluster.add(cores=2)
            if trials >= 6 and not caches:  # The refit will need a new one.
                caches = running(cluster, lambda process: process.cmdline()[:1] == ["ray::NodeFileCache"])
                for cache in caches:
                    cache.kill()
                workers = running(cluster, lambda process: "RayWorker" in process.name())
        assert search.process.wait() == 0, search.lines[-5:]
        assert "".join(search.lines).count("has joined.") == 2
        assert "".join(search.lines).count("A node gets no worker: on ") == 1
        assert (len(caches), len(workers)) == (1, 1)  # The study asks for one worker in all.
        assert not list(second.glob("cache/searches/tree-*"))
    assert Outcome.of(tmp_path / "run") == Outcome.of(run)


def running(cluster, is_wanted):
    """One that has just been killed may end while it is asked."""
    found = []
    for process in cluster.processes():
        with suppress(psutil.NoSuchProcess):
            found += [process] * is_wanted(process)
    return found


def assert_a_full_disk_does_no_harm(study, result, sites, *options):
    command = [sys.executable, "-m", "experiments.faults.full_disk", study, result, *options, "--only", *sites]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"EVOMERGE_POOL": "local"}, check=True)
    outcome = json.loads(result.read_text())
    faults = outcome.pop("faults")
    assert {fault["site"] for fault in faults} == set(sites)
    assert any(fault["had best"] for fault in faults)
    assert {(fault["said"], fault["best whole"], fault["lost"]) for fault in faults} == {(True, True, False)}
    assert outcome == {"same trials": True, "same weights": True, "same rates": True}


@needs_mounts
def test_a_full_disk_spares_the_best_model_and_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    study = sleeper.write_study(tmp_path, (0, 0), 64, trials=10, workers=1)
    assert_a_full_disk_does_no_harm(study, tmp_path / "out.json", ["a trial", "run/best"])


@needs_mounts
def test_a_full_disk_spares_the_refit_and_an_earlier_winner(unbroken, tmp_path):
    study, run, _ = unbroken
    assert_a_full_disk_does_no_harm(study, tmp_path / "out.json", ["a worker's Correct", "run/best"], "--unbroken", run)


def test_a_machine_that_is_too_small_is_refused_with_the_figure(unbroken, tmp_path, monkeypatch):
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")
    monkeypatch.setattr("evomerge.workers.resources._LIBRARIES", 5 * 10**12)
    with pytest.raises(InputError, match=r"a worker needs about 5000\.\d GB of memory, and \d+\.\d GB is free"):
        evomerge.search(unbroken[0], tmp_path)


@pytest.mark.parametrize(
    ("address", "message"),
    [("127.0.0.1", "HOST:PORT"), ("ray://127.0.0.1:1", "HOST:PORT"), ("127.0.0.1:{closed}", "nothing answers")],
)
def test_a_wrong_address_is_refused_at_once(address, message, unbroken, tmp_path, cli, monkeypatch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = address.format(closed=unheard.getsockname()[1])
        status, _, err = cli("search", unbroken[0], "--out", tmp_path / "run", "--ray-address", address)
        monkeypatch.setenv("RAY_ADDRESS", address)
        with pytest.raises(InputError, match=f"RAY_ADDRESS is .*{message}"):
            evomerge.search(unbroken[0], tmp_path / "run")
    assert (status, message in err, list(tmp_path.iterdir())) == (2, True, [])
