"""`run.json`, and its one writer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from evomerge.files import write_json


class StudySettings(BaseModel, frozen=True):
    """A study as its file had it, and the folder where its paths start."""

    content: dict[str, Any]
    folder: str


class RunRecord(BaseModel, frozen=True):
    """What a run has settled so far, beside its trials and scores."""

    format: Literal[1] = 1
    inputs: dict[str, Any]
    """All that the scores and the order of trials depend on, by its place in the study. Files appear as hashes."""

    inputs_format: int = 1
    """Rises when evomerge begins to record a further kind of input."""

    models: dict[str, str]
    """Where each model was last found. Trials name models, so that they survive a move."""

    sets: dict[str, dict[str, str]] = {}
    """Where each scored set was last found, by split and domain."""

    versions: dict[str, str]
    study: str | None = None
    """The study file, as the last command named it."""

    settings: StudySettings | None = None
    """As the last command had them."""

    emphases: dict[str, int] = {}
    """For each parent that is an earlier run, how many models it stands for."""

    earlier_domains: dict[str, dict[str, Any]] = {}
    """Those of such runs, each with the settings by which it was scored."""

    depths: dict[str, int] = {}
    """The number of layers in each module."""

    calibrations: dict[str, dict[str, Any]] = {}
    """By model, as a recipe spells them. Statistics that the run computed have paths relative to its folder."""

    earlier_trials: int | None = None
    """How many of its trials a release with another schedule has made. None until a search has counted them."""

    screening: str | None = None
    finalists: dict[int, float] = {}
    """Their trials, each with the second of the run at which it had been scored."""

    refits: dict[int, dict[str, Any]] = {}
    """By trial, as a recipe spells them, with paths as above."""

    refitted_finalists: dict[int, float] = {}
    """As `finalists`."""

    lost_refits: list[int] = []
    """Trials whose refit was raced out."""

    failed_finalists: dict[int, str] = {}
    """Why trials could not be scored further. Later rounds went on without them, so they are not tried again."""

    exported: str | None = None
    """A hash of the recipe that `best/` was built from."""

    exported_weights: dict[str, str] = {}
    """The hashes of its files of weights."""

    seconds: float = 0.0
    seconds_per_utterance: float | None = None
    lanes: int = 1
    """How many things the workers could do at once, at that pace."""

    def finalist_times(self, refitted: bool) -> dict[int, float]:
        return self.refitted_finalists if refitted else self.finalists


class RunWriter:
    """The only thing that changes a run's record. Every change is on disk when its method returns."""

    def __init__(self, file: Path, record: RunRecord) -> None:
        self._file = file
        self.record = record

    def locate_models(self, models: Mapping[str, str]) -> None:
        self._save(models=dict(models))

    def locate_sets(self, sets: Mapping[str, dict[str, str]]) -> None:
        self._save(sets=dict(sets))

    def describe(self, study: Path | None, settings: StudySettings, depths: Mapping[str, int]) -> None:
        self._save(study=study and str(study), settings=settings, depths=dict(depths))

    def inherit(self, emphases: Mapping[str, int], domains: Mapping[str, dict[str, Any]]) -> None:
        self._save(emphases=dict(emphases), earlier_domains=dict(domains))

    def book_time(self, seconds: float, seconds_per_utterance: float | None, lanes: int) -> None:
        self._save(seconds=seconds, seconds_per_utterance=seconds_per_utterance, lanes=lanes)

    def pin_calibrations(self, calibrations: Mapping[str, dict[str, Any]]) -> None:
        self._save(calibrations={**self.record.calibrations, **calibrations})

    def count_earlier_trials(self, trials: int) -> None:
        if self.record.earlier_trials is None:
            self._save(earlier_trials=trials)

    def set_screening(self, proxy: str) -> None:
        self._save(screening=proxy)

    def add_finalist(self, trial: int, refitted: bool, seconds: float) -> None:
        self._put("refitted_finalists" if refitted else "finalists", trial, round(seconds, 1))

    def fail_finalist(self, trial: int, reason: str) -> None:
        self._put("failed_finalists", trial, reason)

    def pin_refit(self, trial: int, refit: dict[str, Any]) -> None:
        self._put("refits", trial, refit)

    def lose_refit(self, trial: int) -> None:
        self._save(lost_refits=[*self.record.lost_refits, trial])

    def set_exported(self, recipe: str | None, weights: Mapping[str, str]) -> None:
        self._save(exported=recipe, exported_weights=dict(weights))

    def _put(self, field: str, trial: int, value: object) -> None:
        self._save(**{field: {**getattr(self.record, field), trial: value}})

    def _save(self, **changes: object) -> None:
        self.record = self.record.model_copy(update=changes)
        write_json(self._file, self.record.model_dump(mode="json"))
