"""A planned merge, whose tensors are computed as they are read."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any

import torch

from evomerge.calibration.corrections import Correctable, Corrections
from evomerge.calibration.statistics import Statistics, is_pointwise
from evomerge.checkpoints.checkpoint import Checkpoint, TensorInfo
from evomerge.checkpoints.family import Companions
from evomerge.checkpoints.tying import language_model_ties
from evomerge.checkpoints.views import View
from evomerge.checkpoints.weight_norms import Multiplied, lengths
from evomerge.errors import InputError, RunError
from evomerge.files import hash_values
from evomerge.strategies.interpolation import Passthrough
from evomerge.strategies.operands import Adapted, Operand, sample_of
from evomerge.strategies.parents import Parents, WholeModel
from evomerge.strategies.strategy import MergeStrategy, Settings
from evomerge.tensors.engine import TensorEngine
from evomerge.tensors.low_rank import Change, Factors
from evomerge.tensors.memo import Memo

Samples = Callable[[], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Step:
    """The merge method for one tensor, with its settings."""

    strategy: MergeStrategy
    settings: Settings
    has_base: bool
    statistics: tuple[Statistics | None, ...]
    """For each model, those that cover this tensor."""

    scope: Hashable
    """Tensors with one scope are one model to a method that looks at the whole model."""

    format: int
    """That of the recipe. From 3 on, masks are counter-based, and adapters stay factored."""

    @property
    def digests(self) -> list[str | None]:
        return [file.digest if file else None for file in self.statistics]


@dataclass(frozen=True)
class TensorPlan:
    """How one tensor of a merge is made."""

    name: str
    info: TensorInfo
    sources: tuple[Checkpoint, ...]
    """The base comes first, if the step has one."""

    rounding: torch.dtype | None
    """What the inputs are rounded to."""

    step: Step | None
    """None to copy the first source."""

    factors: tuple[str, str] | None = None
    """If it is a factor of a weight norm, the direction and the length. The direction's sources are `Multiplied`."""

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(f"{source.identity(self.name)}:{self.rounding}" for source in self.sources)

    @property
    def is_copy(self) -> bool:
        """A tensor that no model has changed is kept as it is, whatever the method."""
        return self.step is None or (len(self.inputs) > 1 and len(set(self.inputs)) == 1)

    @property
    def axes(self) -> int | None:
        """To a method that calibrates, a pointwise convolution is a matrix."""
        is_fitted = self.step and self.step.strategy.calibrated and self.step.format > 1
        return 2 if is_fitted and is_pointwise(self.info.shape) else None

    @cached_property
    def keeps_factors(self) -> bool:
        is_allowed = self.step is not None and self.step.format > 2 and self.rounding in (None, torch.float32)
        return is_allowed and any(source.low_rank(self.name) for source in self.sources)

    @cached_property
    def identity(self) -> str:
        if self.step is None or self.is_copy:
            return hash_values(self.inputs[0], str(self.info.dtype))
        step = self.step
        method = step.strategy.name + step.strategy.version
        if step.format > 2 and (step.strategy.random or self.keeps_factors):
            method += f" in format {step.format}"
        return hash_values(self.name, self.inputs, str(self.info.dtype), method, vars(step.settings), step.digests)


class MergedCheckpoint(View, Correctable):
    """A merge, with its reference's config and files. Each tensor is computed when it is read."""

    def __init__(
        self,
        reference: Checkpoint,
        inputs: Sequence[Checkpoint],
        plans: Mapping[str, TensorPlan],
        ties: Mapping[str, str],
        engine: TensorEngine,
        memo: Memo,
        teachers: Sequence[Checkpoint] = (),
        refit_key: str = "",
        corrections: Corrections | None = None,
        shares: Mapping[str, float] | None = None,
    ) -> None:
        """`shares` says, for each tensor that is corrected, how much of its correction is added."""
        super().__init__(reference)
        self.label = "the merge"
        self.device = engine.device
        self.inputs = inputs
        self.teachers = teachers
        self.refit_key = refit_key
        self._plans = plans
        self._ties = ties
        self._engine = engine
        self._memo = memo
        self._corrections = corrections
        self._shares = shares or {}
        self._scope_identities: dict[Hashable, str] = {}
        self._surveys: dict[Hashable, dict[Hashable, Any]] = {}

    @cached_property
    def config(self) -> Mapping[str, Any]:
        config = dict(self._origin.config)
        if not config:
            return config
        dtypes = [info.dtype for info in self.tensors.values() if info.dtype.is_floating_point]
        for key in [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]:
            config[key] = str(reduce(torch.promote_types, dtypes)).removeprefix("torch.")
        pairs = {**self._origin.family.ties, **language_model_ties(self._plans)}
        if any(second in self._plans and first in self._plans for second, first in pairs.items()):
            config["tie_word_embeddings"] = False
            if isinstance(text := config.get("text_config"), dict) and text.get("tie_word_embeddings"):
                config["text_config"] = text | {"tie_word_embeddings": False}
        return config

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        names = self._plans.keys() | self._origin.tensors.keys()
        return {name: self._plan(name).info for name in sorted(names)}

    @property
    def ties(self) -> Mapping[str, str]:
        return self._ties

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(file for model in self.inputs for file in model.files))

    def companions(self) -> Companions:
        return self.family.merged_files(self, self._origin.companions())

    def identity(self, name: str) -> str:
        plan = self._plan(name)
        if plan.factors and name == plan.factors[1]:
            return hash_values(self.identity(plan.factors[0]), name, str(plan.info.dtype))
        identity = plan.identity
        if plan.step and plan.step.strategy.whole_model and not plan.is_copy:
            identity = hash_values(identity, self._scope_identity(plan.step.scope))
        if self._corrections and (share := self._shares.get(name)):
            return hash_values(identity, name, self._corrections.digest, *[share] * (share != 1))
        return identity

    def is_merged(self, name: str) -> bool:
        """Whether it lies in a module that the recipe merges, and is not just taken from the reference model."""
        return self._plan(name).step is not None

    def is_passed_through(self, name: str) -> bool:
        """Whether it is one model's tensor, at a scale that the recipe states."""
        step = self._plan(name).step
        return step is not None and isinstance(step.strategy, Passthrough)

    def read(self, name: str) -> torch.Tensor:
        return self.read_with_inputs(name)[0]

    def read_with_inputs(self, name: str) -> tuple[torch.Tensor, Samples]:
        """The tensor, and samples of what it was made from: the base (if any) and each model. A copy has none."""
        plan = self._plan(name)
        if plan.factors:
            result, samples = self._factor(plan, *plan.factors)
        else:
            result, samples = self._compute(plan, self._operands(plan))
        result = result.to(plan.info.dtype)
        if self._corrections and (share := self._shares.get(name)):
            corrections = self._corrections
            kept = self._memo.on_device((corrections.digest, name), lambda: corrections.read(name))
            result = (self._engine.widen(result) + self._engine.widen(kept) * share).to(plan.info.dtype)
        if not self._engine.is_finite(result):
            raise InputError(
                f"the merged {name} overflows {plan.info.dtype}. Use smaller weights or a wider `out_dtype`."
            )
        return result, samples

    def _plan(self, name: str) -> TensorPlan:
        return self._plans[self._ties.get(name, name)]

    def _compute(self, plan: TensorPlan, operands: Sequence[Operand]) -> tuple[torch.Tensor, Samples]:
        if plan.step and math.prod(plan.info.shape) and not (plan.is_copy or self._are_equal(operands)):
            return self._merge(plan, plan.step, operands), lambda: [one.sample() for one in operands]
        return operands[0].stored, tuple

    def _are_equal(self, operands: Sequence[Operand]) -> bool:
        """As where a layer was frozen in training."""

        def compare() -> bool:
            first, *others = operands
            if any(isinstance(one, Adapted) and one.changes_anything for one in operands):
                return False
            return all(_equal(first.stored, other.stored) for other in others)

        return len(operands) > 1 and self._memo.get(("equal", *(one.identity for one in operands)), compare)

    def _factor(self, plan: TensorPlan, direction: str, length: str) -> tuple[torch.Tensor, Samples]:
        """The merged weight is its own direction. One that is some model's keeps that model's factors."""
        whole, shape = self._plans[direction], self._plans[length].info.shape
        operands = self._operands(whole)
        weight = self._compute(whole, operands)[0].cpu()
        weights = [one.stored for one in operands]
        for source, own in zip(whole.sources, weights, strict=False):
            if isinstance(source, Multiplied) and _equal(weight, own.to(weight.dtype)):
                factor = source.factors.read(plan.name)
                return factor.to(plan.rounding or factor.dtype), tuple
        weight = weight.to(whole.info.dtype)
        if plan.name == length:
            return lengths(weight, shape), lambda: [sample_of(lengths(own, shape)) for own in weights]
        # A direction of no length would give NaN.
        return weight.where(lengths(weight, shape) > 0, 1), lambda: list(map(sample_of, weights))

    def _merge(self, plan: TensorPlan, step: Step, operands: Sequence[Operand]) -> torch.Tensor:
        parents = self._parents(plan, step, operands)
        result = step.strategy.merge(parents, step.settings)
        if not isinstance(result, torch.Tensor) or result.shape != parents.shape:
            given = f"the shape {tuple(result.shape)}" if isinstance(result, torch.Tensor) else "no tensor"
            raise RunError(f"{step.strategy.name} gave {given} for {plan.name}, which is {plan.info.shape}.")
        return result.reshape(plan.info.shape)

    def _parents(self, plan: TensorPlan, step: Step, operands: Sequence[Operand]) -> Parents:
        models = list(operands)
        base = models.pop(0) if step.has_base else None
        solved = next((file for file in step.statistics if file and file.holds_directions), None)
        directions = [self._direction(solved, plan.name, index) for index in range(len(models))] if solved else None
        grams = [self._engine.widen(file.read(plan.name)) if file and not solved else None for file in step.statistics]
        # Our methods share what they precompute. A plug-in could mean something else by the same key.
        owner = step.strategy.version and step.strategy.name + step.strategy.version
        shared = f"{owner} {step.format} {base and base.identity}"
        identities = [f"{shared} {own.identity} {digest}" for own, digest in zip(models, step.digests, strict=True)]
        whole = WholeModel(
            partial(self._all_parents, step.scope),
            lambda: self._scope_sizes[step.scope],
            partial(self._scope_identity, step.scope),
            self._memo,
            self._surveys.setdefault(step.scope, {}),
        )
        return Parents(plan.name, models, base, grams, directions, identities, self._engine, self._memo, whole)

    def _direction(self, file: Statistics, name: str, model: int) -> Change:
        """Factors are small enough to stay on a GPU."""
        direction = file.direction(name, model)
        if not isinstance(direction, Factors):
            return direction
        up = self._memo.on_device((file.digest, name, model, "up"), lambda: direction.up)
        down = self._memo.on_device((file.digest, name, model, "down"), lambda: direction.down)
        return Factors(up, down)

    @cached_property
    def _scopes(self) -> Mapping[Hashable, Sequence[TensorPlan]]:
        scopes = defaultdict(list)
        for plan in self._plans.values():
            if plan.step and math.prod(plan.info.shape) and not (plan.factors and plan.name == plan.factors[1]):
                scopes[plan.step.scope].append(plan)
        return scopes

    def _all_parents(self, scope: Hashable) -> Iterator[Parents]:
        for plan in self._scopes[scope]:
            assert plan.step
            yield self._parents(plan, plan.step, self._operands(plan))

    @cached_property
    def _scope_sizes(self) -> Mapping[Hashable, int]:
        return {scope: sum(math.prod(plan.info.shape) for plan in plans) for scope, plans in self._scopes.items()}

    def _scope_identity(self, scope: Hashable) -> str:
        if scope not in self._scope_identities:
            self._scope_identities[scope] = hash_values([plan.inputs for plan in self._scopes[scope]])
        return self._scope_identities[scope]

    def _operands(self, plan: TensorPlan) -> list[Operand]:
        """A copy has only its first."""
        known: dict[str, Operand] = {}

        def operand(source: Checkpoint, is_base: bool) -> Operand:
            new = Operand(source, plan.name, plan.rounding, self._engine, self._memo, plan.axes)
            (found := known.setdefault(new.identity, new)).is_kept |= is_base
            return found

        operands: list[Operand] = []
        keeps_factors = plan.keeps_factors
        for index, source in enumerate(plan.sources[: 1 if plan.is_copy else None]):
            if change := keeps_factors and source.low_rank(plan.name):
                operands.append(Adapted(source, operand(change.origin, True), change))
            else:
                operands.append(operand(source, index == 0 and plan.step is not None and plan.step.has_base))
        return operands


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Most tensors that differ do so at once, and on several threads `torch.equal` is slow to notice."""
    return (a.ndim < 2 or torch.equal(a[:1], b[:1])) and torch.equal(a, b)
