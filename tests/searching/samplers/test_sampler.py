"""A sampler of the user's own, in one file."""

import signal

import pytest

import evomerge
from evomerge import InputError
from evomerge.searching.trials import TrialLog
from experiments.faults.outcome import Outcome
from sleepy import sleepy

TRIALS = 14
CLIMBER = """\
import random

from evomerge import Continuous, Sampler, Start


class Climber(Sampler):
    name = "climber"
    probes_first = False

    def __init__(self, dimensions, opening, seed):
        super().__init__(dimensions, opening, seed)
        self.random = random.Random(seed)
        self.point = opening.best
        self.free = [one.name for one in dimensions if isinstance(one, Continuous)]

    def ask(self):
        return [Start("climb", self.point | {self.random.choice(self.free): self.random.random()}) for _ in range(3)]

    def tell(self, trials):
        self.point = min(trials, key=lambda trial: trial.value).point
"""


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setattr("evomerge.config.plugins._from_files", [])
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")
    (tmp_path / "climber.py").write_text(CLIMBER)
    with sleepy(tmp_path) as save:
        small = {"models": {"m0": "0.safetensors", "m1": "1.safetensors"}, "domains": {"d0": save.domains["d0"]}}
        yield save("study", plugins="climber.py", search={"sampler": "climber", "trials": TRIALS}, **small)


@pytest.mark.slow
def test_it_searches_and_resumes_as_if_unbroken_unless_it_is_edited(study, tmp_path):
    def press_in_mid_round(progress):
        if progress.trials == first + 4 and not progress.winner_fixed:
            signal.raise_signal(signal.SIGTERM)

    evomerge.search(study, tmp_path / "unbroken")
    trials = TrialLog(tmp_path / "unbroken" / "study.db").trials
    labels = [trial.candidate.label for trial in trials]
    first = labels.index("climb")
    assert labels[first:] == ["climb"] * (TRIALS - first)
    leader = min(trials[first : first + 3], key=lambda trial: trial.value)
    assert sum(value != leader.point[name] for name, value in trials[first + 3].point.items()) == 1

    with pytest.raises(evomerge.SearchInterrupted):
        evomerge.search(study, tmp_path / "run", on_progress=press_in_mid_round)
    assert len(TrialLog(tmp_path / "run" / "study.db").trials) < TRIALS
    evomerge.search(study, tmp_path / "run")
    assert Outcome.of(tmp_path / "run") == Outcome.of(tmp_path / "unbroken")

    (tmp_path / "climber.py").write_text(CLIMBER.replace("range(3)", "range(4)"))
    with pytest.raises(InputError, match="code of the sampler"):
        evomerge.search(study, tmp_path / "run")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("self.random.random()", "1.5", r"gives \S+ the value 1\.5\. Make it a number from 0 to 1"),
        ("self.random.random()", "float('nan')", r"gives \S+ the value nan"),
        ("self.point | ", "", r"gives \S+ the value None"),
        ("opening.best", "dict.fromkeys(opening.best, 0.5)", r"gives \S+ the value 0\.5\. Make it one of .*ties"),
        ('Start("climb", ', "(", r"must return a list of `Start\(label, point\)`"),
    ],
)
def test_a_point_outside_the_space_is_refused_and_never_becomes_a_trial(old, new, message, study, tmp_path):
    (tmp_path / "climber.py").write_text(CLIMBER.replace(old, new))
    with pytest.raises(InputError, match=f"the sampler climber {message}"):
        evomerge.search(study, tmp_path / "run")
    assert "climb" not in {trial.candidate.label for trial in TrialLog(tmp_path / "run" / "study.db").trials}
