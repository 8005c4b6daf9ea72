"""How the parents' task vectors relate: their sizes, directions and signs, summed one tensor at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations
from statistics import median

import torch

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.ctc import Reheaded, has_head, is_headless, same_rows
from evomerge.checkpoints.family import matches
from evomerge.errors import InputError
from evomerge.merging.ancestry import KINSHIP, module_of

_CHUNK = 2**16
_TWINS = 0.9999


@dataclass(frozen=True)
class TaskVector:
    """How far one parent lies from the base. `relative_norm` is a share of the base's norm, unless that is zero."""

    norm: float
    relative_norm: float | None
    module_norms: dict[str, float]
    changed_tensors: int
    base_cosine: float | None
    """The median, over the weight matrices, of the parent's cosine with the base."""

    foreign_modules: list[str]
    """Those that do not descend from the base."""


@dataclass(frozen=True)
class Pair:
    """How the task vectors of two parents agree."""

    models: tuple[str, str]
    cosine: float | None
    sign_conflicts: float | None
    """Of the entries that both models changed, the share that they moved in opposite directions."""


@dataclass(frozen=True)
class Diagnostics:
    """The parents' task vectors, over the `tensors` weights that all the models have in one shape."""

    base: str
    tensors: int
    task_vectors: dict[str, TaskVector]
    pairs: list[Pair]

    def warnings(self) -> list[str]:
        unchanged = (name for name, vector in self.task_vectors.items() if self.tensors and not vector.changed_tensors)
        found = [f"{name} has the same weights as {self.base}, and adds nothing." for name in unchanged]
        twins = (pair.models for pair in self.pairs if (pair.cosine or 0) > _TWINS)
        return found + [f"{a} and {b} changed {self.base} in the same direction. Is one a copy?" for a, b in twins]


class _Products:
    """The inner products of one tensor's task vectors. Rows and columns stand for the parents."""

    def __init__(self, name: str, base: Checkpoint, parents: Sequence[Checkpoint]) -> None:
        self.gram, self.signs, self.overlap = torch.zeros(3, len(parents), len(parents), dtype=torch.float64)
        self.with_base = torch.zeros(len(parents), dtype=torch.float64)
        self.base = 0.0
        models = [base, *parents]
        for origin, *parts in zip(*(model.read(name).reshape(-1).split(_CHUNK) for model in models), strict=True):
            origin = origin.double()
            deltas = torch.stack([part.double() for part in parts]).sub_(origin)
            self.base += float(origin @ origin)
            if deltas.any():
                signs = deltas.sign()
                self.gram += deltas @ deltas.T
                self.with_base += deltas @ origin
                self.signs += signs @ signs.T
                self.overlap += signs.abs_() @ signs.T
        self.squares: list[float] = self.gram.diagonal().tolist()
        for model, square in zip(models, [self.base, *self.squares], strict=True):
            if not math.isfinite(square):
                raise InputError(f"{model.label}: {name} holds NaN or infinity. Use a checkpoint that is not broken.")
        self.module = module_of(name, base.family)
        self.is_matrix = sum(size > 1 for size in base.info(name).shape) > 1

    def base_cosine(self, i: int) -> float:
        with_base = float(self.with_base[i])
        lengths = self.base * (self.base + 2 * with_base + self.squares[i])
        return (self.base + with_base) / math.sqrt(max(lengths, 1e-300))


def diagnose(
    base_name: str, base: Checkpoint, parents: Mapping[str, Checkpoint], listener: Callable[[int, int], None] | None
) -> Diagnostics:
    """Raises InputError for NaN or infinity. `listener` gets the tensors done, and their total."""
    models = list(parents.values())
    owners = list(filter(has_head, models))
    other_heads = bool(owners) and (is_headless(base) or not all(same_rows(owner, base) for owner in owners))
    if owners and is_headless(base):
        base = Reheaded(base, owners[0], owners[0])  # For the names of its tensors.
    names = [name for name in base.tensors if name not in base.ties and _is_shared_weight(name, base, models)]
    names = [name for name in names if not (other_heads and matches(base.family.ctc_head, name))]
    tensors = []
    for name in names:
        tensors.append(_Products(name, base, models))
        if listener:
            listener(len(tensors), len(names))
    vectors = {label: _task_vector(tensors, i) for i, label in enumerate(parents)}
    pairs = [_pair(tensors, i, j, (a, b)) for (i, a), (j, b) in combinations(enumerate(parents), 2)]
    return Diagnostics(base_name, len(names), vectors, pairs)


def _task_vector(tensors: Sequence[_Products], i: int) -> TaskVector:
    modules = {name: [one for one in tensors if one.module == name] for name in sorted({one.module for one in tensors})}
    cosines = {name: [one.base_cosine(i) for one in own if one.base and one.is_matrix] for name, own in modules.items()}
    return TaskVector(
        norm=_norm(tensors, i),
        relative_norm=_ratio(_norm(tensors, i), math.sqrt(sum(one.base for one in tensors))),
        module_norms={name: _norm(own, i) for name, own in modules.items()},
        changed_tensors=sum(one.squares[i] > 0 for one in tensors),
        base_cosine=median(chain(*cosines.values())) if any(cosines.values()) else None,
        foreign_modules=[name for name, own in cosines.items() if own and median(own) < KINSHIP],
    )


def _pair(tensors: Sequence[_Products], i: int, j: int, labels: tuple[str, str]) -> Pair:
    product = sum(float(one.gram[i, j]) for one in tensors)
    both_changed = sum(float(one.overlap[i, j]) for one in tensors)
    opposed = (both_changed - sum(float(one.signs[i, j]) for one in tensors)) / 2
    return Pair(labels, _ratio(product, _norm(tensors, i) * _norm(tensors, j)), _ratio(opposed, both_changed))


def _norm(tensors: Sequence[_Products], i: int) -> float:
    return math.sqrt(sum(one.squares[i] for one in tensors))


def _is_shared_weight(name: str, base: Checkpoint, models: Sequence[Checkpoint]) -> bool:
    info = base.info(name)
    shared = all((name in m.tensors or name in m.ties) and m.info(name).shape == info.shape for m in models)
    return shared and base.is_learnt(name) and 0 not in info.shape


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
