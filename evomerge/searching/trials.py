"""The trials of a run, kept as an Optuna study on SQLite."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.exceptions import StorageInternalError
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError

from evomerge.errors import InputError, RunError
from evomerge.files import staged
from evomerge.recipes.candidate import Candidate
from evomerge.recipes.recipe import Recipe
from evomerge.recipes.rules import general
from evomerge.searching.race import Outcome
from evomerge.study.space import Categorical, Dimension, Point

_STUDY_NAME = "evomerge"


@dataclass(frozen=True)
class Trial:
    """A point that has been raced."""

    number: int
    point: Point
    candidate: Candidate
    outcome: Outcome | None
    """None if the trial failed."""

    failure: str | None = None
    round: int | None = None
    """The trials of one round race on the same utterances, against the same incumbent."""

    seconds: float | None = field(default=None, compare=False)
    """When, in the run, it ended."""

    @property
    def value(self) -> float | None:
        """Its estimated mean error rate on dev, plus a penalty for guards that it seems to break. None if it failed."""
        return self.outcome.value if self.outcome else None

    @property
    def clearance(self) -> float:
        """With several objectives, how far it ended a whole race from being dominated. Else zero."""
        return (self.outcome.clearance or 0.0) if self.outcome and self.outcome.finished else 0.0

    def is_ahead(self, standard_errors: float) -> bool:
        """Of the incumbent, at the end of a whole race."""
        return bool(self.outcome and self.outcome.finished and self.outcome.lead > standard_errors)


def best_trial(trials: Sequence[Trial]) -> Trial:
    """The estimates of those that ran a whole race are the surer, so they rank first."""
    return min(trials, key=lambda t: (not t.outcome.finished, t.outcome.value) if t.outcome else (True, math.inf))


class TrialLog:
    """A run's trials. Each is stored once it has ended, whole and in order, so a crash leaves none half done."""

    def __init__(self, database: Path, dimensions: Sequence[Dimension] = ()) -> None:
        """`dimensions` are those of the space, which every trial has."""
        self._choices = {d.name: d.choices for d in dimensions if isinstance(d, Categorical)}
        self._database = database
        with _explained(database):
            if not database.exists():
                _create(database)
            self._study = optuna.load_study(storage=_url(database), study_name=_STUDY_NAME)
            self.trials = [
                _from_optuna(trial, database.parent.resolve()) for trial in self._study.get_trials(deepcopy=False)
            ]
        if dimensions and self.trials and self.trials[0].point.keys() != {d.name for d in dimensions}:
            raise InputError(
                f"{database.parent} holds a search of other modules or parameters than the study has now. Use another "
                "--out. `search.start_from` carries its winner over."
            )

    def append(self, trial: Trial) -> None:
        assert trial.number == len(self.trials)
        candidate = trial.candidate
        recipe = with_corrections_in(candidate.recipe, Path())
        notes: dict[str, object] = {"label": candidate.label, "recipe": recipe.content()}
        notes["fingerprint"] = candidate.fingerprint
        values = self._values(trial)
        notes |= {
            "point": dict(trial.point),
            "round": trial.round,
            "seconds": trial.seconds and round(trial.seconds, 1),
        }
        stored = optuna.create_trial(
            state=TrialState.FAIL if trial.value is None else TrialState.COMPLETE,
            value=trial.value,
            params=values,
            distributions={name: self._distribution(name, value) for name, value in values.items()},
            user_attrs={**notes, "race": trial.outcome and asdict(trial.outcome), "failure": trial.failure},
        )
        with _explained(self._database):
            self._study.add_trial(stored)
        self.trials.append(trial)

    def _distribution(self, name: str, value: float | str) -> BaseDistribution:
        """Only Optuna's own tools read it."""
        if isinstance(value, str):
            return CategoricalDistribution(self._choices[name])
        return FloatDistribution(min(0, math.floor(value)), max(1, math.ceil(value)))

    def _values(self, trial: Trial) -> dict[str, float | str]:
        """For Optuna's dashboard: the choices, and each number of the recipe as its mean over the layers."""
        values: dict[str, float | str] = {name: trial.point[name] for name in self._choices}
        for block in trial.candidate.recipe.blocks().values():
            owners = {"": block.shared_rules} | dict(zip(block.models, block.model_rules, strict=True))
            for parameter in (one for one in block.strategy.parameters if one.search):
                for model, rules in owners.items():
                    if rules.get(parameter.name) and bool(model) == parameter.per_model:
                        name = f"{block.module or 'model'}: {parameter.name}{f' of {model}' * bool(model)}"
                        values[name] = fmean(map(float, general(rules[parameter.name]).knots))
        return values


def _url(database: Path) -> str:
    return URL.create("sqlite", database=str(database)).render_as_string()


def _create(database: Path) -> None:
    """Apart, since Optuna makes its tables in many transactions."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with staged(database) as new:
            storage = optuna.storages.RDBStorage(_url(new))
            optuna.create_study(storage=storage, study_name=_STUDY_NAME, direction="minimize")
            storage.engine.dispose()
    finally:
        optuna.logging.set_verbosity(verbosity)


@contextmanager
def _explained(database: Path) -> Iterator[None]:
    try:
        yield
    except (SQLAlchemyError, StorageInternalError, KeyError) as error:
        cause = getattr(error.__cause__, "orig", None) or getattr(error, "orig", error)
        raise RunError(f"{database} could not be used ({cause}). Check the disk, or restore the file.") from None


def with_corrections_in(recipe: Recipe, run: Path) -> Recipe:
    """A run stores the path of its corrections from its own folder on, so that it can be moved."""
    if not (recipe.refit and recipe.refit.corrections):
        return recipe
    path = run.joinpath(*Path(recipe.refit.corrections).parts[-2:])
    return recipe.with_refit(recipe.refit.model_copy(update={"corrections": str(path)}))


def _from_optuna(trial: FrozenTrial, run: Path) -> Trial:
    notes = trial.user_attrs
    candidate = Candidate(notes["label"], with_corrections_in(Recipe.parse(notes["recipe"]), run), notes["fingerprint"])
    outcome = Outcome(**notes["race"]) if notes["race"] else None
    point = notes.get("point", trial.params)  # Release 0.1.0 kept it as the parameters.
    return Trial(trial.number, point, candidate, outcome, *map(notes.get, ("failure", "round", "seconds")))
