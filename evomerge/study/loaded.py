"""A study with its models and data opened and checked. Whatever is wrong with a user's input surfaces here."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from evomerge.building.from_files import no_audio_note
from evomerge.calibration.protocols import SupportsDistillation, SupportsRefit, SupportsStatistics
from evomerge.calibration.settings import Calibration
from evomerge.calibration.statistics import Statistics, has_large_grams
from evomerge.checkpoints.layout import WHOLE_MODEL
from evomerge.config.documents import blame, lower_keys, read_yaml
from evomerge.config.plugins import SEARCH_SPACES, check_attributes, load_plugin
from evomerge.errors import InputError
from evomerge.evaluation.counts import usual_metric
from evomerge.evaluation.evaluator import Proxy, SupportsProxies, code_files, open_evaluator
from evomerge.evaluation.pieces import pieces_of
from evomerge.files import hash_values
from evomerge.merging.ancestry import check_descent
from evomerge.merging.directions import Regression
from evomerge.recipes.candidate import Candidate
from evomerge.recipes.entries import WeightedAdapter
from evomerge.store.run_folder import RunFolder
from evomerge.study import inputs
from evomerge.study.baselines import built_in_baselines, outside_baseline
from evomerge.study.calibration_plan import CalibrationPlan, assign_calibration, sparing_dev
from evomerge.study.candidates import CandidateFactory, anchored, regmean_entries
from evomerge.study.correcting import corrected_like
from evomerge.study.domains import all_sets, open_data, open_normalizers, sets_with_terms, with_survey
from evomerge.study.earlier_runs import earlier_notes
from evomerge.study.file import SearchOptions, Study, load_plugins
from evomerge.study.file_guard import FileGuard
from evomerge.study.holding_out import hold_out, score_on_all
from evomerge.study.models import StudyModels
from evomerge.study.modules import default_modules, frozen_modules, statistics_notes
from evomerge.study.objective import Objective
from evomerge.study.own_decoding import own_letters, own_prompts
from evomerge.study.pairing import labellers_of, labelling_note, pair, pair_by_exact_name
from evomerge.study.space import BASE, SearchSpace, SpaceOptions, Start, movable
from evomerge.study.start_recipes import missing_method_notes, read_recipe, starts_from
from evomerge.tensors.device import choose_device

_NO_LIMITS = {"fix": None, "bounds": None}
_LEFT_OUT = "clips left out"
"""The input that a run lacks if it began before dev was held out. Such a run keeps to recipes of format 1."""

_NO_STATISTICS = "The evaluator has no `layer_inputs`, so regmean estimates statistics from the weights alone."
_NO_AUDIO = (
    "No model has calibration audio, so regmean goes by the weights alone, and there is no refit. For a better merge, "
    "name each model after its domain, or write it as `NAME: {path: MODEL, calibration: MANIFEST}`."
)


class LoadedStudy:
    """A study that is ready to run. The rest of the code takes these things from it:

    - what was asked: `file`, `content`, `settings`, `options` (the `search` section), `objective`, `device`;
    - the models: `references` (their locations), `checkpoints`, `reference`, and the `engine` that merges them;
    - the speech: `listed` (all clips), `data` (those that are scored), `metrics`, `evaluator`, `calibration`;
    - the `fallback`, which wins if no trial does: the base, or the parent that is an earlier run;
    - of such a run: its `emphases`, and the `earlier_domains`;
    - if regmean is solved once: its `regression`;
    - for final scoring: what it is `against`, whether it `names_baselines`, and else the parents' `own_domains`;
    - for dev sets that have only audio: `labellers` (models, by domain), and the models' `unmerged` recipes;
    - what to score, and how: `space`, `modules`, `starts`, `candidate()`, `baseline_recipes`, `baselines`, `proxies()`;
    - for the run's record: `inputs()`, `own_decoding`, `file_guard`, `notes`.
    """

    def __init__(
        self,
        file: Path,
        overrides: Mapping[str, object],
        device: str | None = None,
        thorough: bool = False,
        revise: Callable[[Study], Study] = lambda study: study,
        out: Path | None = None,
        compares: bool = False,
        content: Mapping[str, Any] | None = None,
    ) -> None:
        """`overrides` replace entries of the study's `search` section. The cheapest checks come first.

        `out` is the folder of the run. If it `compares`, the same clips are scored whichever methods are chosen.
        `content` stands in for that of the file.
        """
        self.file = file
        self._holds_out = not (out and RunFolder(out).was_scored_without(_LEFT_OUT))
        self.format = 2 if self._holds_out else 1
        """1 for a run that release 0.1.0 began. It keeps that release's rules, and so its winner."""

        self._read_settings(read_yaml(file) if content is None else content, revise, overrides, device)
        self._open_models()
        self._pair_parents_with_domains()
        self._open_data(thorough)
        self._choose_labellers()
        self._check_parents()
        self._solves_once = not compares and self._chooses_directions()
        self._open_own_space()
        if not compares:
            self._check_protection()
        self._choose_starts()
        self._choose_baselines()
        self._plan_calibration()
        self._plan_adapter()
        self._hold_out(thorough, compares)

    @cached_property
    def file_guard(self) -> FileGuard:
        """From its first use on, which fetches the weights."""
        weights = [file for model in self.checkpoints.values() for file in model.files]
        return FileGuard([*weights, *code_files(self.evaluator).values()])

    @cached_property
    def baselines(self) -> dict[str, Candidate]:
        """The base comes first. Calibration must be complete."""
        return {name: self._factory.candidate(name, recipe) for name, recipe in self.baseline_recipes.items()}

    @cached_property
    def own_decoding(self) -> dict[str, Any]:
        """What decides some model's transcripts, and is in neither its weights nor the evaluator's fingerprint."""
        prompts = own_prompts(self.checkpoints, self.reference, all_sets(self.data))
        return prompts | own_letters(self.checkpoints, self.reference)

    def open_space(self, options: SpaceOptions, guarded: bool = False, solved_once: bool = False) -> SearchSpace:
        with blame(self.file, "space"):
            kind = load_plugin(SEARCH_SPACES, options.kind)
            if (options.fix or options.bounds or self.settings.keep) and not kind.takes_limits:
                raise InputError(f"the space {options.kind} has no use for `fix` and `bounds`, or `keep`. Remove them.")
            if self.emphases and not kind.takes_limits:
                raise InputError(f"the space {options.kind} cannot protect an earlier run. Use another.")
            options = options.keeping(self._pairing.kept, self.format > 1, guarded, solved_once, self.emphases)
            space = kind(options, list(self.settings.models), self._calibrated)
            check_attributes(space, SearchSpace)
            return space

    def candidate(self, start: Start, refitted: Candidate | None = None, whole: bool = False) -> Candidate:
        """With the corrections of `refitted`. One that cannot be built fails in a worker, which records the reason.

        If it is `whole`, it is not made an adapter, for which there may be no statistics yet.
        """
        recipe = self._factory.finished(start.recipe or self.space.recipe(start.point), self.settings.out_dtype)
        if refitted:
            recipe = corrected_like(recipe, refitted.recipe, start.point)
        if start.recipe:
            recipe = recipe.model_copy(
                update={"seed": start.recipe.seed, "format": min(recipe.format, start.recipe.format)}
            )
        recipe = recipe.model_copy(update={"adapter": None if whole else self._adapter})
        try:
            return self._factory.candidate(start.label, recipe)
        except InputError:
            return Candidate(start.label, recipe, hash_values(recipe.content()))

    def proxies(self, prepared: Iterable[Any]) -> list[Proxy]:
        """Those that it may use, the fastest first. The clips are examples, and are drawn only if there are any."""
        if self.options.screening == "exact" or not isinstance(self.evaluator, SupportsProxies):
            return []
        return list(self.evaluator.proxies([piece for clip in prepared for piece in pieces_of(clip)]))

    def inputs(self) -> dict[str, Any]:
        """What a run cannot be resumed without, by its place in the study."""
        calibrations = self.calibration.inputs() if self._calibrates else {}
        return {
            **inputs.of_settings(self.settings, self.options, self.device, self._start_recipes),
            **inputs.of_models(self.settings, self._models, self.evaluator.fingerprint, all_sets(self.data)),
            **inputs.of_code(self.settings, self.space, self.evaluator, self._start_recipes),
            **{f"calibration of {name}": digest for name, digest in calibrations.items()},
            "audio of the refit": {name: audio.digest for name, (_, audio) in self.calibration.teachers.items()},
            **{f"domains.{name}.labellers": models for name, models in self.labellers.items()},
            "models that earlier runs stand for": self.emphases or None,
            "against": self._rival_of_guards(),
            "search.directions": (self._solves_once and self._calibrates) or None,
            "parents that keep their share": self._pairing.kept or None,
            **({_LEFT_OUT: self._left_out} if self._holds_out else {}),
            **inputs.of_domains(self.settings, self.data, self._normalizers),
            **inputs.of_terms(self.settings, self.data, self.objective.steered_by_terms),
        }

    @property
    def fallback_name(self) -> str:
        """In a sentence."""
        return "the base" if self.fallback == BASE else "the earlier winner"

    @property
    def _calibrated(self) -> list[str]:
        """The models that can have statistics."""
        return [*self._earlier, *self._calibrations]

    def _rival_of_guards(self) -> str | None:
        """Without guards it steers nothing, and may be changed after a search."""
        if self.against == BASE or not self.objective.guards:
            return None
        return self.checkpoints[self.against].fingerprint if self.against in self.checkpoints else self.against

    def _read_settings(
        self, content: object, revise: Callable[[Study], Study], overrides: Mapping[str, object], device: str | None
    ) -> None:
        self.content = lower_keys(content)
        load_plugins(self.content, self.file)
        self.settings = study = revise(Study.parse(self.content, self.file))
        given = {key: value for key, value in overrides.items() if value is not None}
        self.options = SearchOptions.parse({**study.search.model_dump(), **given})
        is_strict = self.options.strict_guards or self.format == 1
        self.objective = Objective(study.domains, study.groups, self.options.objectives, is_strict)
        self._normalizers = open_normalizers(study.domains, study.evaluator.normalizer, self.file)
        with blame(None) if device else blame(self.file, "device"):
            self.device = choose_device(device or study.device)

    def _open_models(self) -> None:
        self._models = StudyModels(self.settings, self.file)
        self.references = self._models.locations
        self.checkpoints = self._models.checkpoints
        self.reference = self._models.reference
        self.emphases = self._models.emphases
        self.earlier_domains = {name: own for run in self._models.earlier.values() for name, own in run.domains.items()}
        self.fallback = next(iter(self.emphases), BASE)
        if "against" not in self.settings.model_fields_set:
            self.settings = self.settings.model_copy(update={"against": {self.fallback: None}})
        self._factory = CandidateFactory(self._models, self.options.seed, self.device, self.format)
        self.engine = self._factory.engine
        with blame(self.file, "evaluator"):
            options = self.settings.evaluator.seen_from(self.file.parent)
            self.evaluator = open_evaluator(self.reference, options, self.device)

    def _pair_parents_with_domains(self) -> None:
        study = self.settings
        with blame(self.file, "space"):
            can_keep = load_plugin(SEARCH_SPACES, study.space.kind).takes_limits
        self._pairing = pair(study, can_keep, self.emphases) if self._holds_out else pair_by_exact_name(study)
        can_calibrate = isinstance(self.evaluator, SupportsStatistics)
        self._calibrations = assign_calibration(study, self._pairing, self.emphases) if can_calibrate else {}
        self._earlier = {name: run for name, run in self._models.earlier.items() if run.has_statistics}
        self.notes = [*self._models.heads.notes, *self._pairing.notes]
        self.notes += earlier_notes(self._models.earlier, study.domains)
        # The space's options are checked before any download. Only the default modules need the weights' names.
        self.open_space(study.space if study.space.modules else study.space.model_copy(update=_NO_LIMITS))

    def _open_data(self, thorough: bool) -> None:
        domains = self.settings.domains
        self.listed = open_data(domains, self.file, self.evaluator, self._normalizers, thorough)
        if self._holds_out:
            self._calibrations = sparing_dev(self._calibrations, self.settings, self.listed, self.file)
        sets = {**self.listed["test"], **self.listed["dev"]}
        self.metrics = {name: domain.metric or usual_metric(sets[name].utterances) for name, domain in domains.items()}

    def _choose_labellers(self) -> None:
        self.labellers: dict[str, list[str]] = {}
        for name, data in self.listed["dev"].items():
            if data.unlabelled:
                with blame(self.file, "domains", name, "dev"):
                    self.labellers[name] = labellers_of(name, self.settings, self._pairing)
        if self.labellers:
            self.notes.append(labelling_note(self.labellers))

    def _check_parents(self) -> None:
        """They must descend from the base in the modules that are merged. Another may have been grafted on."""
        chosen = self.settings.space.modules
        modules = None if not chosen or WHOLE_MODEL in chosen else {name.partition(".")[0] for name in chosen}
        with blame(self.file, "models"):
            # The soup is planned first, so that all configurations are compared before any weights are fetched.
            self._factory.check(self._factory.equal_merge("linear", list(self.settings.models)))
            check_descent("the base", self.checkpoints[BASE], self._models.parents, modules)

    def _chooses_directions(self) -> bool:
        asked, space = self.options.directions, self.settings.space
        kind = load_plugin(SEARCH_SPACES, space.kind)  # It need not derive from SearchSpace.
        obstacles = {
            "this run was begun without them": self.format == 1,
            f"the space {space.kind} cannot use them": not getattr(kind, "takes_directions", False),
            "they hold `emphasis` and `ridge`, which `space` sets": space.limits_the_solution,
            "a model has stored `statistics`": any(one.statistics for one in self._calibrations.values()),
        }
        obstacle = next((reason for reason, stands in obstacles.items() if stands), None)
        if asked and obstacle:
            with blame(self.file, "search", "directions"):
                raise InputError(f"directions cannot be used, since {obstacle}. Remove one of the two.")
        is_wanted = has_large_grams(self.checkpoints[BASE]) if asked is None else asked
        return is_wanted and bool(self._calibrations) and not obstacle

    def _changed_modules(self) -> list[str]:
        """A frozen one stays if the study's limits name it."""
        modules = default_modules(self.reference, self._models.heads, self.format)
        if self.format == 1:
            return modules
        space = self.settings.space
        limited = {key.partition("/")[0].strip().lower() for key in (*(space.fix or ()), *(space.bounds or ()))}
        frozen = frozen_modules(modules, self.checkpoints[BASE], [*self._models.parents.values(), self.reference])
        if left_out := [module for module in frozen if module not in limited and module != WHOLE_MODEL]:
            self.notes.append(f"No model has changed the {' or the '.join(left_out)}, so that is not searched.")
        return [module for module in modules if module not in frozen or module in limited]

    def _open_own_space(self) -> None:
        self.modules = self.settings.space.modules or self._changed_modules()
        guarded = bool(self.objective.guards) and self.format > 1
        options = self.settings.space.model_copy(update={"modules": self.modules})
        self.space = self.open_space(options, guarded, self._solves_once)
        with blame(self.file, "space"):
            if not movable(self.space.dimensions):
                kept = ", ".join(self._pairing.kept)
                cause = f" The shares of {kept} are kept, unless the study has `keep: []`." if kept else ""
                raise InputError(
                    f"nothing is left to search. Fix less, or build the recipe with `evomerge merge`.{cause}"
                )
            self._factory.check(self._factory.finished(self.space.recipe(self.space.starts[0].point)))

    def _check_protection(self) -> None:
        if self.emphases and self.settings.space.methods not in (None, ["regmean"]):
            with blame(self.file, "space", "methods"):
                raise InputError("only regmean protects an earlier run. Remove this key, or name the run's best/.")

    def _choose_starts(self) -> None:
        """The space's own, and then those of `start_from`."""
        recipes = {}
        for index, written in enumerate(self.options.start_from):
            with blame(self.file, "search", "start_from", index):
                recipes[written] = read_recipe(written, self.file.parent, self._models, self._calibrated)
                self._factory.check(self._factory.finished(recipes[written]))
            self.notes += missing_method_notes(written, recipes[written], self.space)
        self._start_recipes = list(recipes.values())
        self.starts = list(self.space.starts)
        limits = self.settings.space.keeping(self._pairing.kept, solved_once=self._solves_once, emphases=self.emphases)
        for label, recipe in recipes.items():
            self.starts += starts_from(label, recipe, self.space, limits)

    def _choose_baselines(self) -> None:
        built_in = built_in_baselines(self.settings, self._models, self._factory, self._calibrated)
        self.unmerged = {name: built_in[name] for name in (BASE, *self.settings.models)}
        [regmean] = built_in["regmean"].blocks().values()
        self.regression = Regression.of(regmean) if self._solves_once else None
        chosen = self.settings.baselines
        self.names_baselines = chosen is not None or self.format == 1
        [self.against] = self.settings.against
        self.own_domains: dict[str, list[str]] = {}
        for name, own in () if self.names_baselines else self._pairing.domains.items():
            if own and name not in (self.against, self.fallback):
                # One that has a mean is compared with the winner, so its guards must be known too.
                has_mean = set(self.objective.members(None)) <= set(own)
                self.own_domains[name] = list(self.settings.domains) if has_mean else own
        if chosen is None:
            chosen = {name: None for name in built_in if name != "regmean" or self.space.calibrates}
        self.baseline_recipes = {name: built_in[name] for name in (BASE, self.fallback)}
        for key, named in (("baselines", chosen), ("against", self.settings.against)):
            with blame(self.file, key):
                for name, written in named.items():
                    if name not in self.baseline_recipes:
                        self.baseline_recipes[name] = built_in.get(name) or outside_baseline(
                            name,
                            written,
                            self.file.parent,
                            self._models,
                            self._factory,
                            {*built_in, *self.baseline_recipes},
                        )
                    self._factory.check(self.baseline_recipes[name])

    def _plan_calibration(self) -> None:
        blocks = [block for start in self.starts if start.recipe for block in start.recipe.blocks().values()]
        self._calibrates = self.space.calibrates or any(block.strategy.calibrated for block in blocks)
        self._calibrates |= bool(self.settings.adapter and self._calibrated)
        is_needed = self._calibrates or "regmean" in self.baseline_recipes
        uncalibrated = [name for name in self.settings.models if name not in (*self._calibrations, *self.emphases)]
        if is_needed and not isinstance(self.evaluator, SupportsStatistics):
            self.notes.append(_NO_STATISTICS)
        elif is_needed and uncalibrated:
            self.notes.append(no_audio_note(uncalibrated))
        if not (is_needed or self.settings.space.methods) and isinstance(self.evaluator, SupportsStatistics):
            self.notes.append(_NO_AUDIO)
        # A run of format 1 has a refit only if it is Whisper's.
        can_refit = isinstance(self.evaluator, SupportsRefit if self.format > 1 else SupportsDistillation)
        refits = self.options.refit and self.space.calibrates and can_refit
        with_audio = [name for name, calibration in self._calibrations.items() if calibration.audio]
        unprotected = [name for name in self._pairing.kept if name not in with_audio]
        if refits and unprotected:
            refits = False
            self.notes.append(f"There is no refit, since it would undo {', '.join(unprotected)}, for want of audio.")
        self.calibration = self._plan(self._calibrations if is_needed else {}, self._factory.statistics, refits)
        self.notes += statistics_notes(self.reference, list(self._models.parents.values()), refits)

    def _plan_adapter(self) -> None:
        """The fallback may win, so it is one too."""
        self._adapter = None
        if not (asked := self.settings.adapter):
            return
        plain = WeightedAdapter(rank=asked.rank)
        with blame(self.file, "adapter"):
            self._factory.check(self._factory.finished(self.space.recipe(self.starts[0].point)).with_adapter(plain))
            self.baseline_recipes[self.fallback] = self.baseline_recipes[self.fallback].with_adapter(plain)
            self._factory.check(self.baseline_recipes[self.fallback])
        given = self.calibration.given
        models = regmean_entries(anchored(self.settings.models, given), given, self.emphases)
        self._adapter = WeightedAdapter(rank=asked.rank, models=models if given else None)

    def _plan(self, used: Mapping[str, Calibration], into: dict[str, Statistics], refits: bool) -> CalibrationPlan:
        return CalibrationPlan(
            used, self.settings, self.file, self.checkpoints, self.evaluator, self.listed, into, refits, self._earlier
        )

    def _hold_out(self, thorough: bool, compares: bool) -> None:
        fitted = self.calibration.fitted_audio
        if compares and not self.calibration.inputs():
            fitted = self._plan(self._calibrations, {}, refits=False).fitted_audio
        with with_survey(self.listed, thorough):
            if self._holds_out:
                held = hold_out(self.listed, fitted, self.settings.domains, self.file)
            else:
                held = score_on_all(self.listed, fitted)
        self.data = held.data
        self.with_terms = sets_with_terms(self.data, self.objective.steered_by_terms, self.file)
        self._left_out = held.left_out
        self.notes += held.notes
