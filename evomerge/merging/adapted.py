"""A merge that is its base with one LoRA adapter.

A linear layer's change is truncated, unless it has the adapter's rank. Any other tensor that has changed is held whole.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evomerge.calibration.condensed import Gram, pooled
from evomerge.calibration.statistics import Statistics, is_linear
from evomerge.calibration.truncation import Layer, truncated
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.errors import InputError
from evomerge.files import hash_values
from evomerge.merging.merged import MergedCheckpoint, Samples
from evomerge.recipes.blocks import Block
from evomerge.tensors.spectra import rounding_noise
from evomerge.tensors.threads import fixed_order

USUAL_RANK = 32

_ROUNDINGS = 8
"""Of float32. A tensor that differs from the base's by no more is the base's."""


class _Source(NamedTuple):
    """One model's Gram matrices."""

    file: Statistics
    place: int


class Weighting:
    """What the layers receive on the calibration audio of some regmeans, each model's as much as its emphasis."""

    def __init__(self, blocks: Iterable[Block], statistics: Callable[[str], Statistics]) -> None:
        self._emphases: dict[_Source, float] = {}
        for block in blocks:
            for place, (given, rules) in enumerate(zip(block.calibrations, block.model_rules, strict=True)):
                if given and (emphasis := fmean(rules["emphasis"][0].knots)):
                    file = statistics(str(given.statistics))
                    self._emphases.setdefault(_Source(file, place * file.holds_directions), emphasis)

    @property
    def files(self) -> list[Statistics]:
        return list(dict.fromkeys(source.file for source in self._emphases))

    def key(self, weight: str) -> list[object]:
        return [(file.digest, place, emphasis) for (file, place), emphasis in self._measuring(weight).items()]

    def gram(self, weight: str) -> Gram | None:
        shares = self._measuring(weight)
        total = sum(shares.values())
        terms = [(file.gram(weight, place), share / total) for (file, place), share in shares.items()]
        return pooled(terms) if terms else None

    def _measuring(self, weight: str) -> Mapping[_Source, float]:
        return {one: share for one, share in self._emphases.items() if one.place in one.file.measured(weight)}


class AdaptedMerge(MergedCheckpoint):
    """A merge in float32, whose linear layers differ from the base's by at most one rank."""

    def __init__(self, base: Checkpoint, rank: int | None, weighting: Weighting, *merge: Any) -> None:
        super().__init__(*merge)
        self.base = base
        self.inputs = list(dict.fromkeys([*self.inputs, base]))
        self._asked_rank = rank
        self._weighting = weighting
        self._layers: dict[str, Layer] = {}
        self._is_changed: dict[str, bool] = {}
        self._check_base()
        shapes = {name: info.shape for name, info in self.tensors.items()}
        for file in weighting.files:
            file.check_shapes(shapes)

    @cached_property
    def rank(self) -> int:
        """At most."""
        if self._asked_rank:
            return self._asked_rank
        changes = ([model.low_rank(name) for model in self.inputs] for name in filter(self._is_factored, self.tensors))
        return max([USUAL_RANK, *(sum(len(one.down) for one in own if one) for own in changes)])

    def identity(self, name: str) -> str:
        own = super().identity(name)
        if not self._is_factored(name):
            return own
        return hash_values(own, self.base.identity(name), "adapter", self.rank, self._weighting.key(name))

    def read_with_inputs(self, name: str) -> tuple[Tensor, Samples]:
        merged, samples = super().read_with_inputs(name)
        if not self._may_differ(name):
            self._is_changed[name] = False
            return merged, samples
        base = self.base.read(name).to(merged)
        if not self._is_factored(name):
            leeway = _ROUNDINGS * torch.finfo(torch.float32).eps * merged.is_floating_point()
            self._is_changed[name] = not torch.allclose(merged, base, rtol=leeway, atol=0)
            return merged, samples
        with fixed_order():
            if name not in self._layers:
                noise = _ROUNDINGS * rounding_noise(base.flatten(1), torch.float32)
                change = (merged - base).flatten(1)
                self._layers[name] = truncated(change, self.rank, noise, lambda: self._weighting.gram(name))
            up, down = self._layers[name].factors
            self._is_changed[name] = bool(len(down))
            return base + (up @ down).view(base.shape), samples

    @cached_property
    def changed(self) -> list[str]:
        """The tensors that the adapter holds. It computes those that have not been read."""
        for name in self.tensors.keys() - self._is_changed.keys():
            self.read(name)
        return [name for name in self.tensors if self._is_changed[name]]

    @property
    def layers(self) -> dict[str, Layer]:
        """Those of them that it holds as factors."""
        return {name: self._layers[name] for name in self.changed if name in self._layers}

    @property
    def is_exact(self) -> bool:
        return all(layer.is_exact for layer in self.layers.values())

    def can_factor(self, name: str) -> bool:
        """PEFT's merge would add the factors of a tied weight twice."""
        is_tied = name in self.base.ties or name in self.base.ties.values()
        return is_linear(name, self.info(name).shape) and self.is_learnt(name) and not is_tied

    def _is_factored(self, name: str) -> bool:
        return self.can_factor(name) and self._may_differ(name)

    def _may_differ(self, name: str) -> bool:
        if self.is_training_aid(name):
            return False
        plan = self._plan(name)
        is_corrected = name in self._shares
        return is_corrected or not plan.is_copy or plan.sources[0].identity(name) != self.base.identity(name)

    def _check_base(self) -> None:
        base = self.base
        if not (base.config and base.folder) or base.family.is_transposed:
            raise InputError(
                f"{base.label} is no Transformers model with ordinary linear layers, so PEFT could not load an adapter "
                "of it. Write the whole model."
            )
        known = set(base.names)
        for name in (name for name in self.names if not self.is_training_aid(name)):
            if name not in known or base.info(name).shape != self.info(name).shape:
                raise InputError(
                    f"the base, {base.label}, has no {name} of the merge's shape, and an adapter cannot add or resize "
                    "a tensor. Write the whole model."
                )
        if lost := [name for name in known - set(self.names) if not base.is_training_aid(name)]:
            raise InputError(f"the merge has no {min(lost)}, and an adapter cannot remove it. Write the whole model.")
