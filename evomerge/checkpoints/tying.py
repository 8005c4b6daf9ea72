"""Tensors that are one in a model. Its files may hold such a tensor under any of its names, or under all."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from evomerge.checkpoints.family import Family, family_of
from evomerge.checkpoints.formats.weight_files import WeightFile

_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte)\.weight$")
_OF_LANGUAGE_MODELS = {
    "lm_head.weight": "model.language_model.embed_tokens.weight",
    "language_model.lm_head.weight": "language_model.model.embed_tokens.weight",
}
"""A speech LLM's output layer and embedding, in its two spellings. They are no family's `ties`, which would change the
fingerprint of a file that holds both."""


class TensorLocation(NamedTuple):
    """Where a tensor lies."""

    file: WeightFile
    key: str
    """The tensor's name in the file."""

    spelling: str
    """Its name in what is written from this checkpoint."""

    def read(self) -> torch.Tensor:
        return self.file.tensors[self.key]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.file.info(self.key).shape


Locations = Mapping[str, TensorLocation]


def find_ties(locations: Locations, pairs: Mapping[str, str], may_omit: bool) -> dict[str, str]:
    """Each second name with its first: those of `pairs` that are equal or left out, and those that share memory."""
    ties = {
        second: first
        for second, first in pairs.items()
        if first in locations and (_equal(locations[second], locations[first]) if second in locations else may_omit)
    }
    ties |= _views({name: location for name, location in locations.items() if name not in ties})
    return {second: ties.get(first, first) for second, first in ties.items()}


def language_model_ties(names: Collection[str]) -> dict[str, str]:
    """The output layer with its embedding, if these are the names of a speech LLM."""
    return {second: first for second, first in _OF_LANGUAGE_MODELS.items() if first in names}


def with_first_names(locations: Locations, pairs: Mapping[str, str]) -> dict[str, TensorLocation]:
    """A tensor that is held under a second name alone gets its first name too."""
    whole = dict(locations)
    for second, first in pairs.items():
        if first not in whole and second in locations:
            location = locations[second]
            prefix = location.spelling.removesuffix(second) if location.spelling.endswith(second) else ""
            whole[first] = location._replace(spelling=prefix + first)
    return whole


def noted_ties(locations: Locations) -> dict[str, str]:
    """Those of the usual ties of which safetensors' `save_model` says that it has kept the second name."""
    return {
        second: first
        for second, first in family_of().ties.items()
        if second in locations and locations[second].file.metadata.get(first) == second
    }


def uneven_ties(models: Sequence[Locations], family: Family) -> dict[str, str]:
    """Second names, each with its first, of tied tensors that some of the models hold under fewer names than others."""
    pairs: dict[str, str] = {}
    for group in _groups(models, family):
        first, *seconds = sorted(group, key=lambda name: (_is_output_layer(name, family), name))
        held = [[model[name] for name in group if name in model] for model in models]
        is_uneven = any(0 < len(locations) < len(group) for locations in held)
        is_known = any(family.ties.get(second) == first for second in seconds)
        if is_uneven and (
            is_known or all(_equal(locations[0], location) for locations in held for location in locations[1:])
        ):
            pairs = dict.fromkeys(seconds, first) | pairs
    return pairs


def _groups(models: Sequence[Locations], family: Family) -> Iterator[set[str]]:
    """Names that may stand for one tensor."""
    anywhere = {name: location for model in models for name, location in model.items()}
    for model in models:
        others = defaultdict(set)
        for second, first in _views(model).items():
            others[first].add(second)
        # safetensors' `save_model` notes each name that it drops, with the one that it keeps.
        for file in dict.fromkeys(location.file for location in model.values()):
            for dropped, kept in file.metadata.items():
                if dropped in anywhere and kept in model:
                    others[kept].add(dropped)
        yield from ({name, *seconds} for name, seconds in others.items())
    for head in (name for name in anywhere if _is_output_layer(name, family)):
        alike = [name for name in filter(_EMBEDDING.search, anywhere) if anywhere[name].shape == anywhere[head].shape]
        if len(alike) == 1:
            yield {head, *alike}


def _is_output_layer(name: str, family: Family) -> bool:
    return any(f".{name}".endswith(f".{layer}.weight") for layer in family.output_layers)


def _views(locations: Locations) -> dict[str, str]:
    """PyTorch files keep tied tensors as views of one storage."""
    owners: dict[object, str] = {}
    ties = {}
    for name, location in sorted(locations.items()):
        if location.file.format in ("pytorch", "nemo") and (tensor := location.read()).numel():
            owner = owners.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype), name)
            if owner != name:
                ties[name] = owner
    return ties


def _equal(a: TensorLocation, b: TensorLocation) -> bool:
    return a.file.info(a.key) == b.file.info(b.key) and torch.equal(a.read(), b.read())
