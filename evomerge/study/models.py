"""Opening the models that a study names."""

from collections.abc import Mapping
from pathlib import Path

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.sources import locate
from evomerge.config.documents import blame
from evomerge.errors import InputError
from evomerge.study.earlier_runs import EarlierRun
from evomerge.study.file import Study
from evomerge.study.modules import plan_heads
from evomerge.study.own_decoding import study_language
from evomerge.study.space import BASE, REFERENCE


class StudyModels:
    """The base, the reference model and the parents of a study, by the names that its recipes use."""

    def __init__(self, study: Study, file: Path) -> None:
        self.earlier = _earlier_runs(study, file)
        """The parent that is a run folder, if one is. It stands for its winner."""

        self.locations = _locate_all(study, file, self.earlier)
        self.load = ModelLoader(self.locations[BASE])
        self.checkpoints: dict[str, Checkpoint] = {}
        for name, location in self.locations.items():
            with blame(file, *model_keys(name)):
                self.checkpoints[name] = self.load(location)
        for name, run in self.earlier.items():
            with blame(file, "models", name):
                run.check(self.checkpoints[BASE])
        self.emphases = {name: run.emphasis for name, run in self.earlier.items()}
        self.parents = {name: self.checkpoints[name] for name in study.models}
        self.heads = plan_heads(study, self.checkpoints, file)
        self.reference = self.checkpoints[self.heads.reference]
        self.language = study_language(self.parents.values(), self.reference)


def model_keys(name: str) -> tuple[str, ...]:
    """Where a study names this model. Joined by dots, they are the key of its fingerprint among a run's inputs."""
    return {BASE: ("base_model",), REFERENCE: ("reference",)}.get(name, ("models", name))


def _earlier_runs(study: Study, file: Path) -> dict[str, EarlierRun]:
    runs: dict[str, EarlierRun] = {}
    for name, parent in study.models.items():
        with blame(file, "models", name):
            if run := EarlierRun.at(parent.path, file.parent):
                if parent.calibration:
                    raise InputError("an earlier run has its own statistics. Remove `calibration`, or name its best/.")
                if runs:
                    raise InputError("a study can add to only one earlier run. Name this one's best/, or remove it.")
                runs[name] = run
    return runs


def _locate_all(study: Study, file: Path, earlier: Mapping[str, EarlierRun]) -> dict[str, str]:
    """An earlier winner is the default reference, so that what is not merged stays as it has it."""
    winners = {name: str(run.folder.best_model.resolve()) for name, run in earlier.items()}
    reference = study.reference or next(iter(winners.values()), None)
    written = {BASE: study.base_model} | ({REFERENCE: reference} if reference else {})
    written |= {name: parent.path for name, parent in study.models.items()} | winners
    locations: dict[str, str] = {}
    for name, model in written.items():
        with blame(file, *model_keys(name)):
            location = locate(model, [file.parent])
            twin = next((other for other, known in locations.items() if known == location), None)
            if twin and REFERENCE not in (name, twin):
                raise InputError(f"this is the same model as '{twin}'. Remove it, or correct the path.")
        locations[name] = location
    return locations
