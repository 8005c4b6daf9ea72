"""The search's own Ray loses a process, as to the system's out-of-memory killer."""

import pytest

from evomerge.searching.trials import TrialLog
from experiments.faults.kills import Search, survivors
from tones import save_tones

pytestmark = pytest.mark.slow

VICTIMS = ["gcs_server", "raylet", "ray::DashboardAgent"]


@pytest.fixture
def study(tmp_path):
    file = save_tones(tmp_path) / "study.yaml"
    file.write_text(file.read_text() + "search: {trials: 200, workers: 1}\nbaselines: [base]\n")
    return file


@pytest.mark.parametrize("victim", VICTIMS)
def test_the_search_stops_with_its_trials_and_no_process_left(victim, study, tmp_path):
    search = Search(study, tmp_path / "run")
    try:
        next(state for state in search.states() if state[0] >= 2)
        children = search.children()
        [process] = [child for child in children if "".join(child.cmdline()[:1]).strip().endswith(victim)]
        process.kill()
        status = search.process.wait(50)  # Ray itself would give up on its GCS after 60.
    finally:
        search.process.kill()
    list(search.states())
    assert (status, survivors(children, 5)) == (1, [])
    assert search.lines[-1].startswith("error: Ray has stopped on this machine"), "".join(search.lines)
    ours = ("checking the models", "error: ", "A worker is replaced")
    assert [line for line in search.lines if not (line.startswith(ours) or "trials done" in line)] == []
    trials = TrialLog(tmp_path / "run" / "study.db").trials
    assert len(trials) >= search.trials
    assert not any(trial.failure for trial in trials)
    assert (tmp_path / "run" / "best" / "model.safetensors").exists()
