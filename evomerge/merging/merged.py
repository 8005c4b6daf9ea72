"""A planned merge, whose tensors are computed as they are read."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import torch

from evomerge.checkpoints.checkpoint import Checkpoint, TensorInfo
from evomerge.checkpoints.corrections import Corrections
from evomerge.checkpoints.layout import TIED_NAMES
from evomerge.checkpoints.statistics import Statistics
from evomerge.errors import InputError
from evomerge.files import hash_values
from evomerge.strategies.strategy import MergeStrategy, Parents, Settings
from evomerge.tensors.engine import TensorEngine
from evomerge.tensors.memo import Memo


@dataclass(frozen=True)
class Step:
    strategy: MergeStrategy
    settings: Settings
    has_base: bool
    statistics: tuple[Statistics | None, ...]
    """For each model, those that cover this tensor."""

    scope: Hashable
    """Tensors with one scope are one model to a method that looks at the whole model."""

    @property
    def digests(self) -> list[str | None]:
        return [file.digest if file else None for file in self.statistics]


@dataclass(frozen=True)
class TensorPlan:
    name: str
    info: TensorInfo
    sources: tuple[Checkpoint, ...]
    """The base comes first, if the step has one."""

    rounding: torch.dtype | None
    """What the inputs are rounded to."""

    step: Step | None
    """None to copy the first source."""

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(f"{source.identity(self.name)}:{self.rounding}" for source in self.sources)

    @property
    def is_copy(self) -> bool:
        """A tensor that no model has changed is kept as it is, whatever the method."""
        return self.step is None or (len(self.inputs) > 1 and len(set(self.inputs)) == 1)

    @cached_property
    def identity(self) -> str:
        if self.step is None or self.is_copy:
            return hash_values(self.inputs[0], str(self.info.dtype))
        step = self.step
        return hash_values(
            self.name, self.inputs, str(self.info.dtype), step.strategy.name, vars(step.settings), step.digests
        )


class MergedCheckpoint(Checkpoint):
    def __init__(
        self,
        reference: Checkpoint,
        inputs: Sequence[Checkpoint],
        plans: Mapping[str, TensorPlan],
        ties: Mapping[str, str],
        engine: TensorEngine,
        memo: Memo,
        refit_key: str = "",
        corrections: Corrections | None = None,
    ) -> None:
        self.label = "the merge"
        self.folder = reference.folder
        self.inputs, self.refit_key = inputs, refit_key
        self._reference, self._plans, self._ties = reference, plans, ties
        self._engine, self._memo, self._corrections = engine, memo, corrections

    @cached_property
    def config(self) -> Mapping[str, Any]:
        config = dict(self._reference.config)
        if not config:
            return config
        dtypes = [info.dtype for info in self.tensors.values() if info.dtype.is_floating_point]
        for key in [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]:
            config[key] = str(reduce(torch.promote_types, dtypes)).removeprefix("torch.")
        if any(second in self._plans and first in self._plans for second, first in TIED_NAMES.items()):
            config["tie_word_embeddings"] = False
        return config

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        names = self._plans.keys() | self._reference.tensors.keys()
        return {name: self._plan(name).info for name in sorted(names)}

    @property
    def ties(self) -> Mapping[str, str]:
        return self._ties

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(file for model in self.inputs for file in model.files))

    def identity(self, name: str) -> str:
        if self._corrections and name in self._corrections.tensors:
            return hash_values(self._plan(name).identity, name, self._corrections.digest)
        return self._plan(name).identity

    def is_merged(self, name: str) -> bool:
        """Whether it lies in a module that the recipe merges, and is not just taken from the reference model."""
        return self._plan(name).step is not None

    def read(self, name: str) -> torch.Tensor:
        return self.read_with_inputs(name)[0]

    def read_with_inputs(self, name: str) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
        """The tensor, and what it was made from: one input for a copy, else the base (if any) and each model."""
        plan = self._plan(name)
        tensors = [self._input(source, plan) for source in plan.sources[: 1 if plan.is_copy else None]]
        result = tensors[0]
        frozen = len(tensors) > 1 and all(torch.equal(result, other) for other in tensors[1:])
        if plan.step and not (plan.is_copy or frozen):
            result = plan.step.strategy.merge(self._parents(plan, plan.step, tensors), plan.step.settings, self._engine)
        result = result.to(plan.info.dtype)
        if self._corrections and (correction := self._corrections.tensors.get(name)) is not None:
            result = (self._engine.widen(result) + self._engine.widen(correction)).to(plan.info.dtype)
        if not self._engine.is_finite(result):
            raise InputError(
                f"the merged {name} overflows {plan.info.dtype}. Use smaller weights or a wider `out_dtype`."
            )
        return result, tensors

    def _plan(self, name: str) -> TensorPlan:
        return self._plans[self._ties.get(name, name)]

    def _parents(self, plan: TensorPlan, step: Step, tensors: Sequence[torch.Tensor]) -> Parents:
        wide, inputs = [self._engine.widen(tensor) for tensor in tensors], list(plan.inputs)
        base, origin = (wide.pop(0), inputs.pop(0)) if step.has_base else (None, None)
        grams = [self._engine.widen(file.read(plan.name)) if file else None for file in step.statistics]
        identities = [f"{origin} {own} {digest}" for own, digest in zip(inputs, step.digests, strict=True)]
        return Parents(plan.name, wide, base, grams, identities, self._memo)

    def _input(self, source: Checkpoint, plan: TensorPlan) -> torch.Tensor:
        tensor = source.read(plan.name)
        if not self._engine.is_finite(tensor):
            raise InputError(f"{source.label}: {plan.name} holds NaN or infinity. Use a checkpoint that is not broken.")
        return tensor.to(plan.rounding or tensor.dtype)
