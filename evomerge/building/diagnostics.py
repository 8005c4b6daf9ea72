"""How the parents' task vectors relate: their sizes, directions and signs, summed one tensor at a time."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import median

import torch
from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.ctc import Reheaded, has_head, is_headless, same_rows
from evomerge.checkpoints.family import matches
from evomerge.errors import InputError
from evomerge.merging.ancestry import KINSHIP, module_of

_CHUNK = 2**16
_TWINS = 0.9999


@dataclass(frozen=True)
class TaskVector:
    norm: float
    relative_norm: float | None
    """As a share of the base's norm. None if that is zero."""

    module_norms: dict[str, float]
    changed_tensors: int
    base_cosine: float | None
    """The median, over the weight matrices, of the parent's cosine with the base."""

    foreign_modules: list[str]
    """Those that do not descend from the base."""


@dataclass(frozen=True)
class Pair:
    models: tuple[str, str]
    cosine: float | None
    sign_conflicts: float | None
    """Of the entries that both models changed, the share that they moved in opposite directions."""


@dataclass(frozen=True)
class Diagnostics:
    base: str
    tensors: int
    """How many were compared: the weights that all the models have in one shape."""

    task_vectors: dict[str, TaskVector]
    pairs: list[Pair]

    def warnings(self) -> list[str]:
        unchanged = (name for name, vector in self.task_vectors.items() if self.tensors and not vector.changed_tensors)
        found = [f"{name} has the same weights as {self.base}, and adds nothing." for name in unchanged]
        twins = (pair.models for pair in self.pairs if (pair.cosine or 0) > _TWINS)
        return found + [f"{a} and {b} changed {self.base} in the same direction. Is one a copy?" for a, b in twins]


class _Sums:
    """Inner products over some tensors. Rows and columns stand for the parents."""

    def __init__(self, count: int) -> None:
        self.gram, self.signs, self.overlap = torch.zeros(3, count, count, dtype=torch.float64)
        self.with_base = torch.zeros(count, dtype=torch.float64)
        self.base = 0.0

    def add(self, base: Tensor, models: Sequence[Tensor]) -> None:
        for origin, *parts in zip(*(tensor.reshape(-1).split(_CHUNK) for tensor in (base, *models)), strict=True):
            origin = origin.double()
            deltas = torch.stack([part.double() for part in parts]).sub_(origin)
            self.base += float(origin @ origin)
            if deltas.any():
                signs = deltas.sign()
                self.gram += deltas @ deltas.T
                self.with_base += deltas @ origin
                self.signs += signs @ signs.T
                self.overlap += signs.abs_() @ signs.T


def diagnose(
    base_name: str, base: Checkpoint, parents: Mapping[str, Checkpoint], listener: Callable[[int, int], None] | None
) -> Diagnostics:
    """Raises InputError for NaN or infinity. `listener` gets the tensors done, and their total."""
    models, labels = list(parents.values()), list(parents)
    owners = list(filter(has_head, models))
    other_heads = bool(owners) and (is_headless(base) or not all(same_rows(owner, base) for owner in owners))
    if owners and is_headless(base):
        base = Reheaded(base, owners[0], owners[0])  # For the names of its tensors.
    names = [name for name in base.tensors if name not in base.ties and _is_shared_weight(name, base, models)]
    names = [name for name in names if not (other_heads and matches(base.family.ctc_head, name))]
    total, changed = _Sums(len(models)), torch.zeros(len(models))
    squares: dict[str, Tensor] = defaultdict(lambda: torch.zeros(len(models), dtype=torch.float64))
    cosines: dict[str, list[list[float]]] = defaultdict(list)
    for done, name in enumerate(names, 1):
        sums = _Sums(len(models))
        sums.add(base.read(name), [model.read(name) for model in models])
        own = sums.gram.diagonal()
        for model, square in zip([base, *models], [torch.tensor(sums.base, dtype=own.dtype), *own], strict=True):
            if not square.isfinite():
                raise InputError(f"{model.label}: {name} holds NaN or infinity. Use a checkpoint that is not broken.")
        for key, value in vars(sums).items():
            vars(total)[key] += value
        module = module_of(name, base.family)
        squares[module] += own
        changed += own > 0
        if sums.base and sum(size > 1 for size in base.info(name).shape) > 1:
            lengths = (sums.base * (sums.base + 2 * sums.with_base + own)).clamp_min(1e-300).sqrt()
            cosines[module].append(((sums.base + sums.with_base) / lengths).tolist())
        if listener:
            listener(done, len(names))

    norms = total.gram.diagonal().sqrt().tolist()

    def vector(i: int) -> TaskVector:
        kinship = {module: [row[i] for row in rows] for module, rows in sorted(cosines.items())}
        return TaskVector(
            norm=norms[i],
            relative_norm=_ratio(norms[i], total.base**0.5),
            module_norms={module: float(own[i].sqrt()) for module, own in sorted(squares.items())},
            changed_tensors=int(changed[i]),
            base_cosine=median(value for values in kinship.values() for value in values) if kinship else None,
            foreign_modules=[module for module, values in kinship.items() if median(values) < KINSHIP],
        )

    def pair(i: int, j: int) -> Pair:
        both = float(total.overlap[i, j])
        cosine = _ratio(float(total.gram[i, j]), norms[i] * norms[j])
        return Pair((labels[i], labels[j]), cosine, _ratio((both - float(total.signs[i, j])) / 2, both))

    vectors = {label: vector(i) for i, label in enumerate(labels)}
    return Diagnostics(base_name, len(names), vectors, [pair(*ij) for ij in combinations(range(len(labels)), 2)])


def _is_shared_weight(name: str, base: Checkpoint, models: Sequence[Checkpoint]) -> bool:
    info = base.info(name)
    shared = all((name in m.tensors or name in m.ties) and m.info(name).shape == info.shape for m in models)
    return shared and base.is_learnt(name) and 0 not in info.shape


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
