"""The study file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, field_validator, model_validator

from evomerge.calibration.settings import CalibrationEntry
from evomerge.config.documents import ANY_CASE, FieldError, Section, blame
from evomerge.config.plugins import SAMPLERS, PythonFile, load_file, load_plugin, plugin_names
from evomerge.config.schemas import Described, choice
from evomerge.errors import suggest
from evomerge.evaluation.evaluator import EvaluatorOptions
from evomerge.files import find_path
from evomerge.recipes.entries import Adapter, DtypeName, with_rank
from evomerge.study.domains import Domain, Group, Names, split_names, terms_part
from evomerge.study.objective import Objective
from evomerge.study.space import BASE, REFERENCE, SpaceOptions
from evomerge.tensors.device import DeviceName

_RESERVED = (BASE, REFERENCE, "soup", "ties", "regmean", "winner")
_Paths = Annotated[
    list[str],
    BeforeValidator(lambda paths: [paths] if isinstance(paths, str) else paths, json_schema_input_type=str | list[str]),
]
_NamesOrNone = Annotated[list[str], BeforeValidator(split_names, json_schema_input_type=str | list[str])]


class Plugins(Section):
    """The part of a study that is needed to check the rest, which may name their methods."""

    plugins: _Paths = Field(default_factory=list)


def load_plugins(study: object, file: Path) -> None:
    """Those that the content of a study file names."""
    named = Plugins.parse({"plugins": study.get("plugins")} if isinstance(study, Mapping) else {}, file)
    for index, written in enumerate(named.plugins):
        with blame(file, "plugins", index):
            load_file(PythonFile.read(find_path(written, [file.parent]) or file.parent / written))


class Parent(Section):
    """A fine-tune or adapter that a study merges."""

    never_blank: ClassVar[tuple[str, ...]] = ("calibration",)

    path: str
    """A folder, a file of weights, a hub id, a registered name, or BASE+ADAPTER."""

    calibration: CalibrationEntry | None = None
    """Its own audio, for regmean. By default that of its domains."""

    domains: _NamesOrNone | None = None
    """Those that it was tuned for. By default they are found by its name."""


def _with_path(written: object) -> object:
    return written if isinstance(written, dict) else {"path": written}


def _by_name(written: object) -> object:
    """Baselines are listed as names, or as `NAME: MODEL`."""
    written = split_names(written)
    if not isinstance(written, list):
        return written
    models: dict[object, object] = {}
    for item in written:
        for name, model in (item if isinstance(item, dict) else {str(item): None}).items():
            if models.setdefault(name, model) != model:
                raise FieldError(f"two models have the name '{name}'. Rename one.")
    return models


_Parent = Annotated[Parent, BeforeValidator(_with_path, json_schema_input_type=str | Parent)]
_Group = Annotated[
    Group,
    BeforeValidator(lambda v: v if isinstance(v, dict) else {"domains": v}, json_schema_input_type=Names | Group),
]
_ByName = dict[str, str | None]
_Baselines = Annotated[_ByName, BeforeValidator(_by_name, json_schema_input_type=str | list[str | _ByName] | _ByName)]


class SearchOptions(Section):
    """The `search` section: a search's budget, seed and sampler."""

    unsupported: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("device", "baselines", "groups"), "Move it to the top level of the study."
    ) | dict.fromkeys(("fix", "bounds"), "Move it under `space`.")

    trials: PositiveInt | None = None
    """Stop after so many trials in all. By default 60, unless `minutes` is given."""

    minutes: PositiveFloat | None = None
    """Fix the winner after so many minutes in all."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """For the sampler, the races' samples and random masks."""

    workers: PositiveInt | None = None
    """Ray actors, on all the nodes together. By default one for each core, as memory allows."""

    timeout: PositiveFloat | None = None
    """Seconds after which a worker's batch counts as hung. By default it follows the model's size and the pace."""

    sample: PositiveInt = 32
    """Utterances in the first sample of a race."""

    screening: Annotated[Literal["auto", "exact"], ANY_CASE] = "auto"
    """`exact` races without proxies."""

    refit: bool = True
    """Whether the search corrects its best start on the parents' audio."""

    directions: bool | None = None
    """Whether regmean is solved once, with fixed emphases and ridge. By default it is, unless the model is tiny."""

    strict_guards: bool = False
    """Whether a merge is rejected even if it exceeds a guard by less than dev can tell from chance."""

    objectives: Names | None = None
    """Two or more domains or groups, among which the search maps out the trade-off."""

    sampler: Annotated[str, ANY_CASE, Described(lambda: choice(plugin_names(SAMPLERS)))] | None = None
    """By default `cmaes`, and with `objectives` `nsga2`. `random` draws uniformly. A plug-in may add others."""

    start_from: _Paths = Field(default_factory=list)
    """Recipe files, or the folders of earlier runs, that are tried among the starting points."""

    @field_validator("objectives", mode="before")
    @classmethod
    def _refuse_groups(cls, written: object) -> object:
        is_nested = isinstance(written, list) and any(isinstance(one, list | dict) for one in written)
        if is_nested or isinstance(written, dict):
            raise FieldError("list names here, as [target, retained], and their domains under the top-level `groups`.")
        return written

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.objectives and len(self.objectives) < 2:
            raise FieldError("a trade-off needs two. Add one, or remove the key and set weights.", "objectives")
        if self.sampler and self.sampler not in (known := plugin_names(SAMPLERS)):
            raise FieldError(
                f"unknown sampler '{self.sampler}'. {suggest(self.sampler, known)} Yours goes in `plugins`.", "sampler"
            )
        if self.sampler == "nsga2" and not self.objectives:
            raise FieldError("it is for several `objectives`. Name them, or remove this key.", "sampler")
        return self.model_copy(update={"sampler": self.sampler or ("nsga2" if self.objectives else "cmaes")})

    @property
    def sampler_class(self) -> Any:
        return load_plugin(SAMPLERS, str(self.sampler))


class Study(Section):
    """The content of a study file: the models, the speech, and what to search."""

    format: Literal[1] = 1
    """The version of this format."""

    base_model: str
    """The model that the others were tuned from."""

    reference: str | None = None
    """Supplies the configuration, the tokenizer and whatever is not merged. By default the base."""

    out_dtype: DtypeName | None = None
    """What candidates are rounded to before they are scored."""

    adapter: Annotated[Adapter | None, BeforeValidator(with_rank, json_schema_input_type=int | Adapter | None)] = None
    """Makes every trial, and so the winner, one LoRA adapter of at most this `rank`."""

    device: DeviceName = "auto"
    """Where merging and decoding run."""

    models: Annotated[dict[str, _Parent], Field(min_length=1)]
    """The fine-tunes or adapters to merge, by name."""

    keep: _NamesOrNone | None = None
    """The models whose share the search may not lower. By default those for which no dev set speaks."""

    baselines: _Baselines | None = None
    """What the winner is compared with: base, soup, ties, regmean, a parent's name, a path, or `NAME: MODEL`."""

    against: _Baselines = Field(default_factory=lambda: _ByName({BASE: None}))
    """The model that the winner would replace, written as a baseline. Guards and the decision compare with it."""

    plugins: _Paths = Field(default_factory=list)
    """Python files with merge methods, spaces, samplers or evaluators of your own. They are run."""

    domains: Annotated[dict[str, Domain], Field(min_length=1)]
    """The speech to score on, by name. The search minimises the weighted mean of their error rates on dev."""

    groups: dict[str, _Group] = Field(default_factory=dict)
    """Names for several domains together, to report, to guard or to trade off."""

    evaluator: EvaluatorOptions = EvaluatorOptions()
    """How speech is decoded and compared."""

    space: SpaceOptions = SpaceOptions()
    """What the search may change."""

    search: SearchOptions = SearchOptions.parse({})
    """How long it goes on, and how."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.models:
            if name in _RESERVED:
                raise FieldError(f"the results use the name '{name}' themselves. Choose another.", "models", name)
            for domain in self.models[name].domains or ():
                if domain not in self.domains:
                    raise FieldError(f"unknown domain '{domain}'. {suggest(domain, self.domains)}", "models", name)
                if not (self.domains[domain].dev or self.domains[domain].train):
                    raise FieldError(
                        f"'{domain}' has only a test set, which steers nothing. Remove it.", "models", name
                    )
        if self.adapter and not self.adapter.rank:
            raise FieldError("say how large it may be, as in `adapter: {rank: 32}`.", "adapter")
        if self.adapter and self.out_dtype:
            raise FieldError("an adapter's weights are not rounded. Remove this, or `adapter`.", "out_dtype")
        for name in self.keep or ():
            if name not in self.models:
                raise FieldError(f"unknown model '{name}'. {suggest(name, self.models)}", "keep")
        for key, named in (("baselines", self.baselines or {}), ("against", self.against)):
            for name, model in named.items():
                if name in (REFERENCE, "winner") or (model and name in (*_RESERVED, *self.models)):
                    raise FieldError(f"the name '{name}' is taken. Choose another.", key)
        if len(self.against) != 1:
            raise FieldError("name one model: the one that the winner would replace.", "against")
        for name, model in self.against.items():
            if model and name in (self.baselines or {}):
                raise FieldError(f"'{name}' is among the baselines. Give only its name here.", "against")
        if not any(domain.dev and domain.weight for domain in self.domains.values()):
            raise FieldError(
                "there is nothing to optimise. Give one domain a `dev` set and a weight above 0.", "domains"
            )
        terms = [terms_part(name) for name, domain in self.domains.items() if domain.terms and domain.dev]
        for name in map(terms_part, (name for name, domain in self.domains.items() if domain.terms)):
            if name in self.domains or name in self.groups:
                raise FieldError(f"the results call a domain's terms '{name}'. Rename the other.", "domains")
        for name, group in self.groups.items():
            if name in self.domains:
                raise FieldError("a domain has this name. Choose another.", "groups", name)
            self._check_steering(group.domains, list(self.domains), "groups", name)
        parts = [*self.domains, *terms, *self.groups]
        self._check_steering(self.search.objectives or [], parts, "search", "objectives")
        return self

    def _check_steering(self, names: list[str], known: list[str], *keys: str) -> None:
        for name in names:
            if name not in known:
                raise FieldError(f"unknown name '{name}'. {suggest(name, known)}", *keys)
            if name in self.domains and not self.domains[name].dev:
                raise FieldError(f"'{name}' has no dev set, and test sets never steer a search. Remove it here.", *keys)

    @property
    def objective(self) -> Objective:
        return Objective(self.domains, self.groups, self.search.objectives, self.search.strict_guards)
