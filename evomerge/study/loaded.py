"""A study with its models and data opened and checked. Whatever is wrong with a user's input surfaces here."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from evomerge.building.from_files import identity_note
from evomerge.calibration.protocols import SupportsRefit, SupportsStatistics
from evomerge.calibration.settings import Calibration
from evomerge.calibration.statistics import Statistics
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.names import read_names
from evomerge.checkpoints.sources import locate
from evomerge.config.documents import Keys, blame, lower_keys, read_yaml
from evomerge.config.plugins import SEARCH_SPACES, check_attributes, code_version, load_plugin
from evomerge.errors import InputError, suggest
from evomerge.evaluation.counts import Metric, usual_metric
from evomerge.evaluation.evaluator import code_files, open_evaluator
from evomerge.evaluation.normalizers import Normalizer, OwnNormalizer, open_normalizer
from evomerge.evaluation.speech_set import SpeechSet
from evomerge.files import find_path, hash_values
from evomerge.merging.ancestry import check_descent
from evomerge.merging.engine import MergeEngine
from evomerge.recipes.candidate import Candidate
from evomerge.recipes.recipe import Recipe
from evomerge.store.run_folder import RunFolder
from evomerge.strategies.registry import all_strategies, find_strategy
from evomerge.strategies.strategy import MergeStrategy
from evomerge.study.calibration_plan import Calibrator, assign_calibration, sparing_dev
from evomerge.study.domains import BadData, open_data, survey
from evomerge.study.file import SearchOptions, Study, load_plugins
from evomerge.study.file_guard import FileGuard
from evomerge.study.holding_out import hold_out, judge_on_all
from evomerge.study.modules import (
    borrows_head,
    default_modules,
    has_own_head,
    own_reference,
    plan_heads,
    statistics_notes,
)
from evomerge.study.own_decoding import own_inputs, own_letters, own_prompts, study_language
from evomerge.study.pairing import pair, pair_by_exact_name
from evomerge.study.space import (
    ALL_METHODS,
    BASE,
    REFERENCE,
    WHOLE_MODEL,
    Categorical,
    SearchSpace,
    SpaceOptions,
    Start,
    movable,
)
from evomerge.study.start_recipes import read_recipe, starts_from
from evomerge.tensors.device import choose_device

_NO_LIMITS = {"fix": None, "bounds": None}
_LEFT_OUT = "clips left out"
"""The input that a run lacks if it began before dev was held out."""

_NO_AUDIO = (
    "No model has calibration audio, so regmean, often the best method, is left out. To use it, name each model after "
    "its domain, or write it as `NAME: {path: MODEL, calibration: MANIFEST}`."
)


def _alone(model: str, reference: str, out_dtype: str | None) -> Recipe:
    entry = {"model": model, "parameters": {"weight": 1}}
    content = {"merge_method": "linear", "models": [entry], "out_dtype": out_dtype}
    return Recipe.parse({**content, "base_model": BASE, "reference": reference})


def _takes_limits(options: SpaceOptions) -> bool:
    return load_plugin(SEARCH_SPACES, options.kind).takes_limits


class LoadedStudy:
    def __init__(
        self,
        file: Path,
        overrides: Mapping[str, object],
        device: str | None = None,
        thorough: bool = False,
        revise: Callable[[Study], Study] = lambda study: study,
        out: Path | None = None,
        compares: bool = False,
    ) -> None:
        """`overrides` replace entries of the study's `search` section. The cheapest checks come first.

        `out` is the folder of the run. If it `compares`, the same clips are scored whichever methods are chosen.
        """
        self._holds_out = not (out and RunFolder(out).was_scored_without(_LEFT_OUT))
        self.file = file
        load_plugins(content := lower_keys(read_yaml(file)), file)
        self.settings = study = revise(Study.parse(content, file))
        given = {key: value for key, value in overrides.items() if value is not None}
        self.options = SearchOptions.parse({**study.search.model_dump(), **given})
        self.objective = study.objective
        self._normalizers = self._open_normalizers()
        with blame(None) if device else blame(file, "device"):
            self.device = choose_device(device or study.device)

        self.references, self.checkpoints = self._open_models()
        self._heads = plan_heads(study, self.checkpoints, file)
        self.reference = reference = self.checkpoints[self._heads.reference]
        self._language = study_language([self.checkpoints[name] for name in study.models], reference)
        with blame(file, "evaluator"):
            self.evaluator = open_evaluator(reference, study.evaluator.seen_from(file.parent), self.device)
        with blame(file, "space"):
            can_keep = _takes_limits(study.space)
        self.pairing = pairing = pair(study, can_keep) if self._holds_out else pair_by_exact_name(study)
        calibrations = assign_calibration(study, pairing) if isinstance(self.evaluator, SupportsStatistics) else {}
        self.calibrated = list(calibrations)
        # Its options are checked before any download. Only the default modules need the weights' names.
        self.open_space(study.space if study.space.modules else study.space.model_copy(update=_NO_LIMITS))
        self.listed = self.data = open_data(study.domains, file, self.evaluator, self._normalizers, thorough)
        """`listed` has all the clips of each set, and `data` in the end only those that are scored."""

        if self._holds_out:
            calibrations = sparing_dev(calibrations, study, self.listed, file)
        self.calibrated = list(calibrations)
        self.metrics: dict[str, Metric] = {
            name: domain.metric or usual_metric({**self.data["test"], **self.data["dev"]}[name].utterances)
            for name, domain in study.domains.items()
        }

        statistics: dict[str, Statistics] = {}
        self.engine = MergeEngine(self.checkpoints.__getitem__, statistics.__getitem__, self.device)
        with blame(file, "models"):
            # The soup is planned first, so that all configurations are compared before any weights are fetched.
            self.engine.build(self._merged("linear", list(study.models), None))
            self._check_descent()
        self.modules = study.space.modules or default_modules(reference, self._heads)
        self.space = self.open_space(study.space.model_copy(update={"modules": self.modules}))
        with blame(file, "space"):
            if not movable(self.space.dimensions):
                kept = f" The shares of {', '.join(pairing.kept)} are kept, unless the study has `keep: []`."
                raise InputError(
                    "nothing is left to search. Fix less, or build the recipe with `evomerge merge`."
                    + (kept if pairing.kept else "")
                )
            first = self._finished(self.space.recipe(self.space.starts[0].point), None)
            self.engine.build(first.recalibrated(lambda *_: None))
        parents = [self.checkpoints[name] for name in study.models]
        self.notes = [*self._heads.notes, *pairing.notes, *statistics_notes(reference, parents)]
        self._own_recipes = self._read_own_recipes()
        self.starts = list(self.space.starts)
        for label, recipe in self._own_recipes.items():
            drops_kept = any(set(pairing.kept) - set(block.sources) for block in recipe.blocks().values())
            as_it_is = not (study.space.fix or study.space.bounds or drops_kept)
            self.starts += starts_from(label, recipe, self.space, as_it_is)
        self.baseline_recipes = self._choose_baselines(calibrations)
        with blame(file, "baselines"):
            for recipe in self.baseline_recipes.values():
                self.engine.build(recipe.recalibrated(lambda *_: None))

        blocks = [block for start in self.starts if start.recipe for block in start.recipe.blocks().values()]
        self._calibrates = self.space.calibrates or any(block.strategy.calibrated for block in blocks)
        self.calibrator = self._open_calibrator(calibrations, statistics)
        heard = self.calibrator.heard
        if compares and not self.calibrator.inputs():
            heard = Calibrator(calibrations, study, file, self.checkpoints, self.evaluator, self.data, {}, False).heard
        try:
            held = hold_out(self.data, heard, study, file) if self._holds_out else judge_on_all(self.data, heard)
        except InputError as error:
            raise (BadData(str(error), survey(self.listed)) if thorough else error) from None
        self.data, self._left_out = held.data, held.left_out
        self.notes += held.notes

    @cached_property
    def file_guard(self) -> FileGuard:
        """From its first use on, which fetches the weights."""
        weights = [file for model in self.checkpoints.values() for file in model.files]
        return FileGuard([*weights, *code_files(self.evaluator).values()])

    @cached_property
    def baselines(self) -> dict[str, Candidate]:
        """The base comes first. Calibration must be complete."""
        return {name: self._candidate(name, recipe) for name, recipe in self.baseline_recipes.items()}

    @cached_property
    def own_decoding(self) -> dict[str, Any]:
        """What decides some model's transcripts, and is in neither its weights nor the evaluator's fingerprint."""
        return own_prompts(self.checkpoints, self.reference, self._sets) | own_letters(self.checkpoints, self.reference)

    @property
    def _sets(self) -> list[SpeechSet]:
        return [data for domains in self.data.values() for data in domains.values()]

    def open_space(self, options: SpaceOptions) -> SearchSpace:
        with blame(self.file, "space"):
            kind = load_plugin(SEARCH_SPACES, options.kind)
            if (options.fix or options.bounds or self.settings.keep) and not _takes_limits(options):
                raise InputError(f"the space {options.kind} has no use for `fix` and `bounds`, or `keep`. Remove them.")
            space = kind(options.keeping(self.pairing.kept), list(self.settings.models), self.calibrated)
            check_attributes(space, SearchSpace)
            return space

    def candidate(self, start: Start) -> Candidate:
        """One that cannot be built fails in a worker, where the reason is recorded."""
        recipe = self._finished(start.recipe or self.space.recipe(start.point), self.settings.out_dtype)
        if start.recipe:
            recipe = recipe.model_copy(update={"seed": start.recipe.seed})
        try:
            return self._candidate(start.label, recipe)
        except InputError:
            return Candidate(start.label, recipe, hash_values(recipe.content()))

    def inputs(self) -> dict[str, Any]:
        """What a run cannot be resumed without, by its place in the study."""
        study = self.settings
        decoder = (
            "the files of evaluator.command" if study.evaluator.command else "decoding files of the reference model"
        )
        inputs: dict[str, Any] = {
            "out_dtype": study.out_dtype,
            "device": self.device,
            "order of models and domains": [*study.models, *study.domains],
            **{f"search.{key}": getattr(self.options, key) for key in ("seed", "sample", "screening", "sampler")},
            **{f"evaluator.{key}": value for key, value in study.evaluator.model_dump(exclude={"timeout"}).items()},
            **{f"space.{key}": value for key, value in study.space.model_dump().items()},
            **{f"groups.{name}": group.model_dump() for name, group in study.groups.items()},
            "search.objectives": self.options.objectives,
            "search.start_from": [hash_values(r.content() | {"format": 1}) for r in self._own_recipes.values()] or None,
            decoder: self.evaluator.fingerprint,
        }
        for name, keys in self._model_keys().items():
            inputs[".".join(map(str, keys))] = self.checkpoints[name].fingerprint
        inputs |= own_inputs({name: self.checkpoints[name] for name in self._model_keys()}, self.reference, self._sets)
        inputs |= {f"the code of the method {one.name}": one.version for one in self._methods() if one.version}
        if not self.options.refit:
            inputs["search.refit"] = False
        if self._calibrates:
            inputs |= {f"calibration of {name}": digest for name, digest in self.calibrator.inputs().items()}
        plugins = {"space": type(self.space), "evaluator": type(self.evaluator)}
        inputs |= {f"code of the {role}": code_version(kind) or None for role, kind in plugins.items()}
        inputs["audio of the refit"] = {name: audio.digest for name, (_, audio) in self.calibrator.lessons.items()}
        inputs["parents that keep their share"] = self.pairing.kept or None
        if self._holds_out:
            inputs[_LEFT_OUT] = self._left_out
        for name, domain in study.domains.items():
            digests = {split: sets[name].digest for split, sets in self.data.items() if name in sets}
            inputs |= {f"domains.{name}.{key}": value for key, value in (domain.model_dump() | digests).items()}
            if isinstance(normalize := self._normalizers[name], OwnNormalizer):
                inputs[f"the code of {normalize.name}"] = normalize.version
        return inputs

    def _methods(self) -> list[MergeStrategy]:
        """Those that a trial may use, short of the built-in ones. A plug-in's space may use any."""
        named = self.settings.space.methods or []
        is_open = named == ALL_METHODS or code_version(type(self.space))
        own = [block.strategy for recipe in self._own_recipes.values() for block in recipe.blocks().values()]
        return [*(all_strategies() if is_open else map(find_strategy, named)), *own]

    def _open_calibrator(
        self, calibrations: Mapping[str, Calibration], statistics: dict[str, Statistics]
    ) -> Calibrator:
        study = self.settings
        needed = self._calibrates or "regmean" in self.baseline_recipes
        if needed and (uncalibrated := [name for name in study.models if name not in calibrations]):
            self.notes.append(identity_note(uncalibrated))
        if not (needed or study.space.methods) and isinstance(self.evaluator, SupportsStatistics):
            self.notes.append(_NO_AUDIO)
        refits = self.options.refit and self.space.calibrates and isinstance(self.evaluator, SupportsRefit)
        audible = [name for name, calibration in calibrations.items() if calibration.audio]
        if refits and (silent := [name for name in self.pairing.kept if name not in audible]):
            refits = False
            self.notes.append(f"There is no refit, since it would undo {', '.join(silent)}, for want of audio.")
        used = calibrations if needed else {}
        return Calibrator(used, study, self.file, self.checkpoints, self.evaluator, self.data, statistics, refits)

    def _check_descent(self) -> None:
        """In the modules that are merged. Another may have been grafted on."""
        chosen = self.settings.space.modules
        modules = None if not chosen or WHOLE_MODEL in chosen else {name.partition(".")[0] for name in chosen}
        parents = {name: self.checkpoints[name] for name in self.settings.models}
        check_descent("the base", self.checkpoints[BASE], parents, modules)

    def _model_keys(self) -> dict[str, Keys]:
        reference: dict[str, Keys] = {REFERENCE: ("reference",)} if self.settings.reference else {}
        return {BASE: ("base_model",), **reference, **{name: ("models", name) for name in self.settings.models}}

    def _open_models(self) -> tuple[dict[str, str], dict[str, Checkpoint]]:
        parents = {name: parent.path for name, parent in self.settings.models.items()}
        written = {BASE: self.settings.base_model, REFERENCE: self.settings.reference or "", **parents}
        references: dict[str, str] = {}
        for name, keys in self._model_keys().items():
            with blame(self.file, *keys):
                reference = locate(written[name], [self.file.parent])
                twin = next((other for other, known in references.items() if known == reference), None)
                if twin not in (None, REFERENCE) and name != REFERENCE:
                    raise InputError(f"this is the same model as '{twin}'. Remove it, or correct the path.")
                references[name] = reference
        self._load, checkpoints = ModelLoader(references[BASE]), {}
        for name, keys in self._model_keys().items():
            with blame(self.file, *keys):
                checkpoints[name] = self._load(references[name])
        return references, checkpoints

    def _open_normalizers(self) -> dict[str, Normalizer]:
        """By domain."""
        with blame(self.file, "evaluator", "normalizer"):
            usual = open_normalizer(self.settings.evaluator.normalizer, self.file.parent)
        chosen = {}
        for name, domain in self.settings.domains.items():
            with blame(self.file, "domains", name, "normalizer"):
                chosen[name] = open_normalizer(domain.normalizer, self.file.parent) if domain.normalizer else usual
        return chosen

    def _read_own_recipes(self) -> dict[str, Recipe]:
        """By the names that the study gives for them."""
        recipes = {}
        choices = {choice for d in self.space.dimensions if isinstance(d, Categorical) for choice in d.choices}
        for index, written in enumerate(self.options.start_from):
            with blame(self.file, "search", "start_from", index):
                recipe = read_recipe(written, self.file.parent, self.checkpoints, self._load, self.calibrated)
                recipes[written] = recipe
                self.engine.build(self._finished(recipe, None).recalibrated(lambda *_: None))
            if others := sorted({block.strategy.name for block in recipe.blocks().values()} - choices):
                lack = f"The space has no {', '.join(others)}, so the search cannot build on {written}."
                self.notes.append(f"{lack} See `space.methods`, `fix` and `bounds`.")
        return recipes

    def _choose_baselines(self, calibrated: Collection[str]) -> dict[str, Recipe]:
        study, parents, dtype = self.settings, list(self.settings.models), self.settings.out_dtype
        anchored = [*parents, BASE] if BASE in calibrated else parents
        own = {
            BASE: self._base(),
            **{name: self._as_it_is(name) for name in parents},
            "soup": self._merged("linear", parents, dtype),
            "ties": self._merged("ties", parents, dtype, density=0.2),
            "regmean": self._merged("regmean", anchored, dtype, calibrated),
        }
        if study.baselines is None:
            return {name: recipe for name, recipe in own.items() if name != "regmean" or self.space.calibrates}
        chosen = {BASE: own[BASE]}
        for name, written in study.baselines.items():
            if name in own:
                chosen[name] = own[name]
                continue
            with blame(self.file, "baselines"):
                if not (written or "/" in name or name in read_names() or find_path(name, [self.file.parent])):
                    raise InputError(f"unknown baseline '{name}'. {suggest(name, own)} Write others as `NAME: MODEL`.")
                self.checkpoints[name] = self._load(locate(written or name, [self.file.parent]))
                if not has_own_head(self.checkpoints[name], self.reference):
                    self.engine.build(self._merged("linear", [name], None))
            chosen[name] = self._as_it_is(name)
        return chosen

    def _base(self) -> Recipe:
        """It may win and be exported, so it gets the reference's files unless it has letters of its own."""
        base, dtype = self.checkpoints[BASE], self.settings.out_dtype
        if has_own_head(base, self.reference):
            return _alone(BASE, BASE, dtype)
        return self._merged("linear", [BASE], dtype)

    def _as_it_is(self, name: str) -> Recipe:
        """With its own statistics and its own head, which a merge would take from the reference model."""
        if reference := own_reference(self.checkpoints[name], self.reference):
            self.checkpoints[f"the reference of {name}"] = reference
        return _alone(name, f"the reference of {name}" if reference else self._heads.reference, None)

    def _merged(
        self, method: str, models: list[str], dtype: str | None, calibrated: Collection[str] = (), **parameters: float
    ) -> Recipe:
        # Each has its own weight, since one for all would bring the base into the soup.
        entries = [
            {"model": m, "parameters": {"weight": 1}, "calibration": {"statistics": m} if m in calibrated else None}
            for m in models
        ]
        content = {"merge_method": method, "base_model": BASE, "parameters": parameters}
        headless = all(borrows_head(self.checkpoints[name], self.reference) for name in models)
        listed = {"modules": {"encoder": {"models": entries}}} if self._heads.kept or headless else {"models": entries}
        return self._finished(Recipe.parse({**content, **listed}), dtype)

    def _finished(self, recipe: Recipe, out_dtype: str | None) -> Recipe:
        reference = self._heads.reference
        if self._heads.kept and recipe.modules and WHOLE_MODEL in recipe.modules and "ctc" not in recipe.modules:
            content = recipe.content()  # `default` would take the head too.
            head = {"merge_method": "linear", "models": [{"model": reference, "parameters": {"weight": 1}}]}
            recipe = Recipe.parse({**content, "modules": {**content["modules"], "ctc": head}})
        added = {"reference": None if reference == BASE == recipe.base_model else reference, "out_dtype": out_dtype}
        added |= {"language": self._language}
        added |= {"tokenizer_source": reference} if self._heads.realigned else {}
        return recipe.model_copy(update={**added, "seed": self.options.seed})

    def _candidate(self, label: str, recipe: Recipe) -> Candidate:
        return Candidate(label, recipe, self.engine.build(recipe).fingerprint)
