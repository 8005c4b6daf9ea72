"""Tensors that are one in a model. Its files may hold such a tensor under any of its names, or under all."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from evomerge.checkpoints.family import Family, family_of
from evomerge.checkpoints.formats.weight_files import WeightFile

_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte)\.weight$")


class Home(NamedTuple):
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


Homes = Mapping[str, Home]


def find_ties(homes: Homes, pairs: Mapping[str, str], may_omit: bool) -> dict[str, str]:
    """Each second name with its first: those of `pairs` that are equal or left out, and those that share memory."""
    ties = {
        second: first
        for second, first in pairs.items()
        if first in homes and (_equal(homes[second], homes[first]) if second in homes else may_omit)
    }
    ties |= _views({name: home for name, home in homes.items() if name not in ties})
    return {second: ties.get(first, first) for second, first in ties.items()}


def with_first_names(homes: Homes, pairs: Mapping[str, str]) -> dict[str, Home]:
    """A tensor that is held under a second name alone gets its first name too."""
    whole = dict(homes)
    for second, first in pairs.items():
        if first not in whole and second in homes:
            home = homes[second]
            prefix = home.spelling.removesuffix(second) if home.spelling.endswith(second) else ""
            whole[first] = home._replace(spelling=prefix + first)
    return whole


def noted_ties(homes: Homes) -> dict[str, str]:
    """Those of the usual ties of which safetensors' `save_model` says that it has kept the second name."""
    return {
        second: first
        for second, first in family_of().ties.items()
        if second in homes and homes[second].file.metadata.get(first) == second
    }


def uneven_ties(models: Sequence[Homes], family: Family) -> dict[str, str]:
    """Second names, each with its first, of tied tensors that some of the models hold under fewer names than others."""
    pairs: dict[str, str] = {}
    for group in _groups(models, family):
        first, *seconds = sorted(group, key=lambda name: (_is_output_layer(name, family), name))
        held = [[model[name] for name in group if name in model] for model in models]
        is_uneven = any(0 < len(homes) < len(group) for homes in held)
        is_known = any(family.ties.get(second) == first for second in seconds)
        if is_uneven and (is_known or all(_equal(homes[0], home) for homes in held for home in homes[1:])):
            pairs = dict.fromkeys(seconds, first) | pairs
    return pairs


def _groups(models: Sequence[Homes], family: Family) -> Iterator[set[str]]:
    """Names that may stand for one tensor."""
    anywhere = {name: home for model in models for name, home in model.items()}
    for model in models:
        others = defaultdict(set)
        for second, first in _views(model).items():
            others[first].add(second)
        # safetensors' `save_model` notes each name that it drops, with the one that it keeps.
        for file in dict.fromkeys(home.file for home in model.values()):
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


def _views(homes: Homes) -> dict[str, str]:
    """PyTorch files keep tied tensors as views of one storage."""
    owners: dict[object, str] = {}
    ties = {}
    for name, home in sorted(homes.items()):
        if home.file.format in ("pytorch", "nemo") and (tensor := home.read()).numel():
            owner = owners.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype), name)
            if owner != name:
                ties[name] = owner
    return ties


def _equal(a: Home, b: Home) -> bool:
    return a.file.info(a.key) == b.file.info(b.key) and torch.equal(a.read(), b.read())
