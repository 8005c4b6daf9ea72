"""A study with its models and data opened and checked. Whatever is wrong with a user's input surfaces here."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.sources import locate
from evomerge.documents import Keys, blame, read_yaml
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import open_evaluator
from evomerge.evaluation.normalizers import NORMALIZERS
from evomerge.evaluation.speech_set import SpeechSet
from evomerge.files import find_path
from evomerge.merging.engine import MergeEngine
from evomerge.merging.recipe import Recipe
from evomerge.plugins import SEARCH_SPACES, load_plugin
from evomerge.searching.objective import Objective
from evomerge.searching.space import BASE, REFERENCE, Point, SearchSpace
from evomerge.searching.study import SearchOptions, Study
from evomerge.store.summary import SPLITS, Split


@dataclass(frozen=True)
class Candidate:
    label: str
    recipe: Recipe
    fingerprint: str
    """Of its weights. Recipes that are spelt differently but build the same model share their scores."""


class Problem:
    def __init__(self, file: Path, overrides: Mapping[str, object]) -> None:
        """`overrides` replace entries of the study's `search` section. The cheapest checks come first."""
        self._file = file
        self.study = study = Study.parse(read_yaml(file), file)
        given = {key: value for key, value in overrides.items() if value is not None}
        self.options = SearchOptions.parse({**study.search.model_dump(), **given})
        self.objective = Objective(study.domains)
        with blame(file, "space"):
            self.space: SearchSpace = load_plugin(SEARCH_SPACES, study.space.kind)(study.space, list(study.models))

        self.references, self.checkpoints = self._open_models()
        with blame(file, "evaluator"):
            self.evaluator = open_evaluator(self.checkpoints.get(REFERENCE, self.checkpoints[BASE]), study.evaluator)
        self.data = self._open_data()

        self.engine = MergeEngine(self.checkpoints.__getitem__)
        with blame(file, "models"):
            self.baselines = self._baselines()
        with blame(file, "space"):
            self.candidate("", self.space.starts[0].point)

    def candidate(self, label: str, point: Point) -> Candidate:
        return self._candidate(label, self.space.recipe(point), self.study.out_dtype)

    def inputs(self) -> dict[str, Any]:
        """What a run cannot be resumed without, by its place in the study."""
        study = self.study
        inputs: dict[str, Any] = {
            "out_dtype": study.out_dtype,
            "order of models and domains": [*study.models, *study.domains],
            "search.seed": self.options.seed,
            "search.sample": self.options.sample,
            **{f"evaluator.{key}": value for key, value in study.evaluator.model_dump().items()},
            **{f"space.{key}": value for key, value in study.space.model_dump().items()},
            "decoding files of the reference model": self.evaluator.fingerprint,
        }
        for name, keys in self._model_keys().items():
            inputs[".".join(map(str, keys))] = self.checkpoints[name].fingerprint
        for name, domain in study.domains.items():
            digests = {split: sets[name].digest for split, sets in self.data.items() if name in sets}
            inputs |= {f"domains.{name}.{key}": value for key, value in (domain.model_dump() | digests).items()}
        return inputs

    def _model_keys(self) -> dict[str, Keys]:
        reference: dict[str, Keys] = {REFERENCE: ("reference",)} if self.study.reference else {}
        return {BASE: ("base_model",), **reference, **{name: ("models", name) for name in self.study.models}}

    def _open_models(self) -> tuple[dict[str, str], dict[str, Checkpoint]]:
        written = {BASE: self.study.base_model, REFERENCE: self.study.reference or "", **self.study.models}
        references: dict[str, str] = {}
        for name, keys in self._model_keys().items():
            with blame(self._file, *keys):
                reference = locate(written[name], [self._file.parent])
                twin = next((other for other, known in references.items() if known == reference), None)
                if twin not in (None, REFERENCE) and name != REFERENCE:
                    raise InputError(f"this is the same model as '{twin}'. Remove it, or correct the path.")
                references[name] = reference
        load, checkpoints = ModelLoader(references[BASE]), {}
        for name, keys in self._model_keys().items():
            with blame(self._file, *keys):
                checkpoints[name] = load(references[name])
        return references, checkpoints

    def _open_data(self) -> dict[Split, dict[str, SpeechSet]]:
        data: dict[Split, dict[str, SpeechSet]] = {split: {} for split in SPLITS}
        normalize = NORMALIZERS[self.study.evaluator.normalizer]
        for name, domain in self.study.domains.items():
            with blame(self._file, "domains", name, "language"):
                self.evaluator.check_language(domain.language)
            for split in SPLITS:
                if written := getattr(domain, split):
                    with blame(self._file, "domains", name, split):
                        path = find_path(written, [self._file.parent]) or self._file.parent / written
                        data[split][name] = SpeechSet(path, domain.language, self.evaluator, normalize)
        steering = {clip for dev in data["dev"].values() for clip in dev.clips}
        for name, test in data["test"].items():
            # A stray duplicate is common in real corpora. Most of a set is a mistake.
            if 2 * (shared := sum(clip in steering for clip in test.clips)) > len(test):
                with blame(self._file, "domains", name, "test"):
                    raise InputError(
                        f"{shared} of its {len(test)} clips are in a dev set too, so the search would be tuned on it. "
                        "Use other clips."
                    )
        return data

    def _baselines(self) -> dict[str, Candidate]:
        def merged(label: str, method: str, models: list[str], dtype: str | None, **parameters: float) -> Candidate:
            content = {"merge_method": method, "base_model": BASE, "parameters": {"weight": 1, **parameters}}
            return self._candidate(label, Recipe.parse({**content, "models": models}), dtype)

        parents, dtype = list(self.study.models), self.study.out_dtype
        # The soup is planned first, so that all parents' configurations are compared before any weights are fetched.
        soup = merged("soup", "linear", parents, dtype)
        return {
            BASE: merged(BASE, "linear", [BASE], dtype),
            **{name: merged(name, "linear", [name], None) for name in parents},
            "soup": soup,
            "ties": merged("ties", "ties", parents, dtype, density=0.2),
        }

    def _candidate(self, label: str, recipe: Recipe, out_dtype: str | None) -> Candidate:
        reference = REFERENCE if self.study.reference else None
        recipe = recipe.model_copy(update={"reference": reference, "out_dtype": out_dtype, "seed": self.options.seed})
        return Candidate(label, recipe, self.engine.build(recipe).fingerprint)
