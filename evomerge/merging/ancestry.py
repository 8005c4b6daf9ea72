"""Whether models descend from one another, judged by a few of their matrices."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from statistics import median

import torch

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.ctc import Reheaded, has_head, is_headless
from evomerge.checkpoints.family import Family, matches
from evomerge.checkpoints.layout import layout_of, modules_of
from evomerge.errors import InputError

KINSHIP = 0.5
"""A fine-tune's matrices keep a cosine near 1 with the base's, and those trained from another start have one near 0."""

_REST = "other"
_MATRICES = 7
"""Of each module."""

_FEWEST, _MOST = 256, 2**16
"""Entries of a matrix. Fewer can have any cosine by chance, and more tell nothing new."""


def check_descent(
    base_name: str, base: Checkpoint, parents: Mapping[str, Checkpoint], modules: Collection[str] | None = None
) -> None:
    """Refuse a parent that does not descend from the base in each of `modules`, by default in all."""
    for fault in descent_faults(base_name, base, parents, modules):
        raise InputError(fault)


def descent_faults(
    base_name: str, base: Checkpoint, parents: Mapping[str, Checkpoint], modules: Collection[str] | None = None
) -> Iterator[str]:
    """A message for each parent that is unrelated to the base in one of `modules`, by default in any."""
    for name, parent in parents.items():
        cosines = kinship(base, parent)
        foreign = [module for module, cosine in cosines.items() if cosine < KINSHIP]
        if any(modules is None or module in modules for module in foreign):
            where = "" if len(foreign) == len(cosines) else f" in {', '.join(foreign)}"
            yield (
                f"{name} does not descend from {base_name}{where}: their weights are unrelated, and would merge into "
                "noise. Leave it out, or correct the base."
            )


def share_nothing(a: Checkpoint, b: Checkpoint) -> bool:
    """Whether they are unrelated in every module that can be compared."""
    return max(kinship(a, b).values(), default=1) < KINSHIP


def module_of(name: str, family: Family) -> str:
    return (modules_of(name, family) or (_REST,))[-1]


def kinship(a: Checkpoint, b: Checkpoint) -> dict[str, float]:
    """For each module, the median cosine of some matrices that both have.

    CTC heads are left out, since every fine-tune of a pre-trained encoder begins its own. Where a stack differs in
    depth, a layer of the shallower model is compared with every layer of the deeper, and the nearest counts.
    """
    is_ctc = has_head(a) or has_head(b)
    if is_ctc:
        owner = a if has_head(a) else b
        a, b = (Reheaded(one, owner, owner) if is_headless(one) else one for one in (a, b))  # For the tensors' names.
    family = a.family if a.config else b.family
    ours, theirs = (layout_of(model.names, family) for model in (a, b))
    names = defaultdict(list)
    for name in sorted(a.tensors.keys() & b.tensors.keys()):
        if _is_comparable(name, a, b) and not (is_ctc and matches(family.ctc_head, name)):
            names[module_of(name, family)].append(name)

    def nearest(name: str) -> float | None:
        place, pairs = ours.places[name], [(name, name)]
        if place.stack and (depth := ours.depths[place.stack]) != (other := theirs.depths.get(place.stack, depth)):
            layers = [place.in_layer(layer) for layer in range(max(depth, other))]
            pairs = [(name, layer) if depth < other else (layer, name) for layer in layers]
        cosines = (_cosine(a, first, b, second) for first, second in pairs)
        return max((cosine for cosine in cosines if cosine is not None), default=None)

    found = {}
    for module, own in sorted(names.items()):
        count = min(_MATRICES, len(own))
        sample = (nearest(own[index * len(own) // count]) for index in range(count))
        if cosines := [cosine for cosine in sample if cosine is not None]:
            found[module] = median(cosines)
    return found


def _is_comparable(name: str, a: Checkpoint, b: Checkpoint) -> bool:
    """Norms are not, since they are near 1 in any two models."""
    info = a.info(name)
    is_matrix = sum(size > 1 for size in info.shape) > 1 and math.prod(info.shape) >= _FEWEST
    return is_matrix and a.is_learnt(name) and not a.is_training_aid(name) and info.shape == b.info(name).shape


def _cosine(a: Checkpoint, first: str, b: Checkpoint, second: str) -> float | None:
    """None where one is missing, zero or not finite. The merge refuses the last by itself."""
    if first not in a.tensors or second not in b.tensors or a.info(first).shape != b.info(second).shape:
        return None
    if a.identity(first) == b.identity(second):
        return 1.0
    x, y = (tensor.reshape(-1)[:_MOST].double() for tensor in (a.read(first), b.read(second)))
    cosine = float(torch.dot(x, y) / (x.norm() * y.norm()))
    return cosine if math.isfinite(cosine) else None
