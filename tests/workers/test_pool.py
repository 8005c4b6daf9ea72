"""What every pool does, whatever its workers are."""

import os
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from evomerge import InputError, RunError
from evomerge.checkpoints.loader import ModelLoader
from evomerge.errors import Halted
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge.workers.choice import PoolChoice
from evomerge.workers.tasks import Task
from evomerge.workers.worker import WorkerConfig
from tones import save_tones


@dataclass(frozen=True, kw_only=True)
class Echo(Task):
    """Notes each attempt in a file, and raises its `error` while it has more than `most` clips at once."""

    is_long = False
    log: Path
    error: Exception | None = None
    most: int = 0

    def run(self, worker):
        size = self.at_once or len(self.clips)
        with self.log.open("a") as log:
            print(self.model, size, file=log)
        if self.error and size > self.most:
            raise self.error
        return self.model, list(worker.checkpoints), os.getpid()


@pytest.fixture(scope="module", params=["local", "ray"])
def pool(request, family):
    from ray import cloudpickle

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    model = ModelLoader()(str(family / "a"))
    config = WorkerConfig({"a": model}, {}, open_evaluator(model, EvaluatorOptions()), "cpu")
    with closing(PoolChoice.of(request.param).open(config, 1, None)) as opened:
        assert not opened.has_started
        opened.kind = request.param
        yield opened


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


def run(pool, *tasks):
    return list(pool.run(tasks, lambda: None))


def test_tasks_run_on_a_worker_that_has_the_models(pool, log):
    jobs = run(pool, *(Echo(model=name, log=log) for name in "xy"))
    assert [job.result[:2] for job in jobs] == [("x", ["a"]), ("y", ["a"])]
    assert (jobs[0].result[2] == os.getpid()) is (pool.kind == "local")
    assert (pool.size, jobs[1].was_warm) == (1, True)


@pytest.mark.parametrize(
    ("error", "kind", "text"), [(ValueError("no"), RunError, "ValueError: no"), (InputError("no"), InputError, "no")]
)
def test_an_error_is_tried_once_more_and_then_becomes_a_typed_failure(error, kind, text, pool, log):
    [job] = run(pool, Echo(model="x", clips=[1], log=log, error=error))
    assert (type(job.failure), str(job.failure), log.read_text()) == (kind, text, "x 1\n" * 2)


def test_finished_work_is_not_lost_to_a_limit_that_passed_meanwhile(pool, log):
    def check_limit():
        assert not (log.exists() and jobs)

    jobs = []
    for job in pool.run([Echo(model="x", log=log)], check_limit):
        jobs.append(job)
    assert jobs[0].done


def test_a_full_disk_halts_the_work_and_blames_no_task(pool, log):
    with pytest.raises(Halted, match="No space left"):
        run(pool, Echo(model="x", clips=[1], log=log, error=OSError(28, "No space left on device")))
    assert run(pool, Echo(model="y", log=log))[0].done


def test_work_that_is_due_goes_before_work_ahead_and_cancelled_work_is_not_done(pool, log):
    ahead = pool.submit(Echo(model="ahead", log=log), is_due=False)
    pool.cancel([pool.submit(Echo(model="cancelled", log=log))])
    run(pool, Echo(model="due", log=log))
    ahead.is_due = True
    while not ahead.has_ended:
        pool.wait()
    assert log.read_text() == "due 0\nahead 0\n"


def test_a_batch_is_halved_until_memory_holds_it_and_the_size_is_kept_from_the_second_time_on(pool, log):
    if pool.kind == "ray":
        pytest.skip("each halving starts a new actor there, which `cluster/test_faults.py` covers")
    jobs = run(pool, *(Echo(model=name, clips=[1] * 8, log=log, error=MemoryError(), most=4) for name in "xyz"))
    assert all(job.done for job in jobs)
    assert log.read_text().splitlines() == ["x 8", "x 4", "y 8", "y 4", "z 4"]


def test_a_search_on_the_local_pool_needs_no_ray(tmp_path):
    program = """import sys; sys.modules["ray"] = None
from evomerge.cli.commands import main; main()"""
    command = [sys.executable, "-c", program, "search", save_tones(tmp_path) / "study.yaml", "--trials", "2"]
    refused, done = (
        subprocess.run([*command, "--pool", kind], cwd=tmp_path, capture_output=True, text=True)
        for kind in ("ray", "LOCAL")
    )
    assert (refused.returncode, refused.stderr.splitlines()[-1]) == (
        2,
        "error: Ray is not installed. Install it, or use --pool local.",
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "runs" / "study" / "best" / "model.safetensors").exists()


def test_the_choice_of_a_pool(monkeypatch):
    monkeypatch.delenv("EVOMERGE_POOL", raising=False)
    assert not PoolChoice.of(None).is_local
    monkeypatch.setenv("EVOMERGE_POOL", "local")
    assert (PoolChoice.of(None).is_local, PoolChoice.of("ray").is_local) == (True, False)
    assert PoolChoice.of(None, "auto") == PoolChoice(False, "auto")
    with pytest.raises(InputError, match="Did you mean 'local'"):
        PoolChoice.of("locale")
    with pytest.raises(InputError, match="Remove --ray-address"):
        PoolChoice.of("local", "auto")
