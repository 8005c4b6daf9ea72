"""From a bare recipe to a candidate, with what every recipe of a study has in common."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from evomerge.calibration.settings import Calibration
from evomerge.calibration.statistics import Statistics
from evomerge.checkpoints.layout import WHOLE_MODEL
from evomerge.merging.engine import MergeEngine
from evomerge.recipes.candidate import Candidate
from evomerge.recipes.entries import ModelEntry
from evomerge.recipes.recipe import Recipe
from evomerge.study.models import StudyModels
from evomerge.study.modules import borrows_head
from evomerge.study.space import BASE


def anchored(parents: Iterable[str], calibrated: Collection[str]) -> list[str]:
    """The models of a study's regmean: its parents, and then the base if that has statistics."""
    return [*parents, BASE] if BASE in calibrated else list(parents)


def regmean_entries(names: Sequence[str], calibrated: Collection[str], emphases: Mapping[str, int]) -> list[ModelEntry]:
    """These models at regmean's defaults, with the study's statistics."""
    return [
        ModelEntry(
            model=name,
            parameters={"weight": 1} | ({"emphasis": emphases[name]} if name in emphases else {}),
            calibration=Calibration(statistics=name) if name in calibrated else None,
        )
        for name in names
    ]


class CandidateFactory:
    """Gives recipes the study's reference model, language and seed, and plans their merges."""

    def __init__(self, models: StudyModels, seed: int, device: str, format: int) -> None:
        self._models = models
        self._seed = seed
        self._format = format
        self.statistics: dict[str, Statistics] = {}  # By model. Calibration fills it in.
        self.engine = MergeEngine(models.checkpoints.__getitem__, self.statistics.__getitem__, device)

    def candidate(self, label: str, recipe: Recipe) -> Candidate:
        return Candidate(label, recipe, self.engine.build(recipe).fingerprint)

    def check(self, recipe: Recipe) -> None:
        """Raises InputError if it cannot be built. It needs no statistics yet."""
        self.engine.build(recipe.uncalibrated())

    def finished(self, recipe: Recipe, out_dtype: str | None = None) -> Recipe:
        heads = self._models.heads
        if heads.kept and recipe.modules and WHOLE_MODEL in recipe.modules and "ctc" not in recipe.modules:
            content = recipe.content()  # `default` would take the head too.
            head = {"merge_method": "linear", "models": [{"model": heads.reference, "parameters": {"weight": 1}}]}
            recipe = Recipe.parse({**content, "modules": {**content["modules"], "ctc": head}})
        added = {"out_dtype": out_dtype, "language": self._models.language, "seed": self._seed}
        added["format"] = 1 if 1 in (recipe.format, self._format) else 3
        added["reference"] = None if heads.reference == BASE == recipe.base_model else heads.reference
        if heads.realigned:
            added["tokenizer_source"] = heads.reference
        return recipe.model_copy(update=added)

    def equal_merge(
        self,
        method: str,
        names: list[str],
        dtype: str | None = None,
        calibrated: Collection[str] = (),
        **parameters: float,
    ) -> Recipe:
        """Each model has its own weight of 1, since one weight for all would bring the base into the soup."""
        models = self._models
        entries = regmean_entries(names, calibrated, models.emphases if method == "regmean" else {})
        headless = all(borrows_head(models.checkpoints[name], models.reference) for name in names)
        listed = {"modules": {"encoder": {"models": entries}}} if models.heads.kept or headless else {"models": entries}
        recipe = Recipe.parse({"merge_method": method, "base_model": BASE, "parameters": parameters, **listed})
        return self.finished(recipe, dtype)
