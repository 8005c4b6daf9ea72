"""What a run records of its study, and cannot be resumed without. The keys are stored, and are shown to users."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from evomerge.config.plugins import code_version
from evomerge.evaluation.normalizers import Normalizer, OwnNormalizer
from evomerge.evaluation.speech_set import SpeechSet
from evomerge.files import hash_values
from evomerge.recipes.recipe import Recipe
from evomerge.strategies.registry import all_strategies, find_strategy
from evomerge.study.domains import Data
from evomerge.study.file import SearchOptions, Study
from evomerge.study.models import StudyModels, model_keys
from evomerge.study.own_decoding import own_inputs
from evomerge.study.space import ALL_METHODS, SearchSpace


def of_settings(study: Study, options: SearchOptions, device: str, starts: Iterable[Recipe]) -> dict[str, Any]:
    return {
        "out_dtype": study.out_dtype,
        "adapter": study.adapter and study.adapter.rank,
        "device": device,
        "order of models and domains": [*study.models, *study.domains],
        **{f"search.{key}": getattr(options, key) for key in ("seed", "sample", "screening", "sampler")},
        **{f"evaluator.{key}": value for key, value in study.evaluator.model_dump(exclude={"timeout"}).items()},
        **{f"space.{key}": value for key, value in study.space.model_dump().items()},
        **{f"groups.{name}": group.model_dump() for name, group in study.groups.items()},
        "search.objectives": options.objectives,
        "search.start_from": [hash_values(recipe.content() | {"format": 1}) for recipe in starts] or None,
        "search.strict_guards": options.strict_guards or None,
        **({} if options.refit else {"search.refit": False}),
    }


def of_models(study: Study, models: StudyModels, evaluator: str, sets: Iterable[SpeechSet]) -> dict[str, Any]:
    """`evaluator` is the fingerprint of what decodes them."""
    decoder = "the files of evaluator.command" if study.evaluator.command else "decoding files of the reference model"
    named = {name: models.checkpoints[name] for name in models.locations}
    weights = {".".join(model_keys(name)): model.fingerprint for name, model in named.items()}
    return {decoder: evaluator} | weights | own_inputs(named, models.reference, sets)


def of_code(study: Study, space: SearchSpace, evaluator: object, starts: Collection[Recipe]) -> dict[str, Any]:
    """Of the plug-ins that a trial may use. A plug-in's space may use any method."""
    named = study.space.methods or []
    is_open = named == ALL_METHODS or code_version(type(space))
    methods = list(all_strategies() if is_open else map(find_strategy, named))
    methods += [block.strategy for recipe in starts for block in recipe.blocks().values()]
    return {
        **{f"the code of the method {method.name}": method.version for method in methods if method.version},
        "code of the space": code_version(type(space)) or None,
        "code of the evaluator": code_version(type(evaluator)) or None,
        "code of the sampler": code_version(study.search.sampler_class) or None,
    }


def of_domains(study: Study, data: Data, normalizers: Mapping[str, Normalizer]) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    for name, domain in study.domains.items():
        digests = {split: sets[name].digest for split, sets in data.items() if name in sets}
        inputs |= {f"domains.{name}.{key}": value for key, value in (domain.model_dump() | digests).items()}
        normalize = normalizers[name]
        if isinstance(normalize, OwnNormalizer):
            inputs[f"the code of {normalize.name}"] = normalize.version
    return inputs


def of_terms(study: Study, data: Data, steering: Collection[str]) -> dict[str, Any]:
    """A list that is only reported may be changed after a search."""
    inputs = {}
    for name in steering:
        settings, terms = study.domains[name].terms, data["dev"][name].terms
        assert settings and terms
        inputs[f"domains.{name}.terms"] = hash_values(settings.weight, settings.max_regression, sorted(terms.terms))
    return inputs
