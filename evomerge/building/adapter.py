"""A merge's adapter as PEFT saves one, and what is said of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from evomerge.calibration.layers import checkpoint_names
from evomerge.checkpoints.checkpoint import Checkpoint, TensorInfo
from evomerge.checkpoints.deltas.adapter_files import CONFIG_NAME
from evomerge.checkpoints.deltas.adapter_keys import KEY_PREFIX
from evomerge.checkpoints.destination import LORA
from evomerge.checkpoints.family import Companions
from evomerge.checkpoints.sources import HUB_ID
from evomerge.checkpoints.spellings import as_parametrized, standard
from evomerge.checkpoints.views import as_companion
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import skeleton_of
from evomerge.files import hash_values
from evomerge.limits import ADAPTER_RANK
from evomerge.merging.adapted import AdaptedMerge
from evomerge.recipes.entries import ModelEntry, WeightedAdapter
from evomerge.recipes.recipe import Recipe
from evomerge.tensors.low_rank import Factors


def format_with(rank: int | None, format: str | None) -> str | None:
    """A rank alone asks for an adapter too."""
    if rank is not None and format not in (None, LORA):
        raise InputError(f"--rank is that of an adapter. Use --format {LORA}, or leave it out.")
    return format if rank is None else LORA


def as_adapter(recipe: Recipe, rank: int | None, models: Sequence[ModelEntry] | None = None) -> Recipe:
    """What the recipe says of its adapter stays, but for a `rank` that is given. `models` weight a truncation."""
    if not recipe.base_model:
        raise InputError("an adapter applies to a base. Name that in the recipe, as `base_model`.")
    if rank is not None and not (isinstance(rank, int) and 1 <= rank <= ADAPTER_RANK):
        raise InputError(f"--rank must be a whole number from 1 to {ADAPTER_RANK}, not {rank!r}.")
    own = recipe.adapter or WeightedAdapter()
    return recipe.with_adapter(WeightedAdapter(rank=rank or own.rank, models=own.models or list(models or ()) or None))


@dataclass(frozen=True)
class AdapterReport:
    """What an adapter holds of its merge."""

    rank: int
    layers: int
    truncated: int
    weighted: int
    """Of the truncated layers, those for which there were calibration statistics."""

    whole: int
    """Tensors that are no linear layer's weight."""

    @classmethod
    def of(cls, merge: AdaptedMerge) -> "AdapterReport":
        layers = merge.layers.values()
        return cls(
            rank=max([1, *(len(layer.factors.down) for layer in layers)]),
            layers=len(layers),
            truncated=sum(not layer.is_exact for layer in layers),
            weighted=sum(layer.is_weighted for layer in layers),
            whole=len(merge.changed) - len(layers),
        )

    def __str__(self) -> str:
        text = f"The adapter has rank {self.rank}, and is exact."
        if self.truncated:
            way = "weighted by the calibration statistics" if self.weighted else "with no calibration statistics"
            text = f"The merge is truncated to rank {self.rank} in {self.truncated} of {self.layers} layers, {way}."
        return text + f" It holds {self.whole} other tensors whole." * bool(self.whole)


class PeftAdapter(Checkpoint):
    """The tensors and files of a merge's adapter. Every layer has one rank, since servers refuse a `rank_pattern`."""

    def __init__(self, merge: AdaptedMerge, base: str) -> None:
        """`base` is a located reference."""
        self.label = merge.label
        self._merge = merge
        self._base = base
        self._rank = AdapterReport.of(merge).rank
        self._skeleton = skeleton_of(merge)
        renamed = {name: own for own, name in checkpoint_names(self._skeleton).items()} if self._skeleton else {}
        spelt = standard([renamed.get(name, name) for name in merge.names])
        self._loaded = {name: spelt[renamed.get(name, name)] for name in merge.names}
        """What each tensor is called in the model that PEFT is given."""

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        infos = {key: TensorInfo(tuple(factor.shape), torch.float32) for key, factor in self._factors.items()}
        return infos | {key: self._merge.info(name) for key, name in self._whole.items()}

    @property
    def files(self) -> tuple[Path, ...]:
        return self._merge.files

    def read(self, name: str) -> Tensor:
        return self._factors[name] if name in self._factors else self._merge.read(self._whole[name])

    def identity(self, name: str) -> str:
        return hash_values(self._merge.fingerprint, name)

    def companions(self) -> Companions:
        _, files = self._merge.family.exported(self._merge.config, self._merge.companions())
        return {**files, CONFIG_NAME: as_companion(self._options())}

    def _options(self) -> dict[str, Any]:
        """A local base is not named, since the folder may be published."""
        hub = HUB_ID.fullmatch(self._base)
        return {
            "peft_type": "LORA",
            "base_model_name_or_path": hub["repository"] if hub else None,
            "revision": hub["revision"] if hub else None,
            "r": self._rank,
            "lora_alpha": self._rank,
            "target_modules": list(map(self._module, self._targets)),
            "modules_to_save": self._copied or None,
            "bias": "all" if any(map(self._is_linear_bias, self._whole.values())) else "none",
            "inference_mode": True,
        }

    @cached_property
    def _targets(self) -> dict[str, Factors]:
        """By weight. PEFT refuses an adapter without any, so a merge that changes none gets empty factors."""
        merge = self._merge
        layers = {name: layer.factors for name, layer in merge.layers.items() if self._is_linear(name)}
        if not layers:
            name = next(filter(self._is_linear, merge.tensors))
            outputs, inputs = merge.info(name).shape[:2]
            layers = {name: Factors(torch.zeros(outputs, 0), torch.zeros(0, inputs))}
        return layers

    @cached_property
    def _factors(self) -> dict[str, Tensor]:
        held = {}
        for name, (up, down) in self._targets.items():
            kernel = self._merge.info(name).shape[2:]
            missing = self._rank - len(down)
            for letter, factor in (("A", pad(down, (0, 0, 0, missing))), ("B", pad(up, (0, missing)))):
                held[f"{KEY_PREFIX}{self._module(name)}.lora_{letter}.weight"] = factor.reshape(*factor.shape, *kernel)
        return held

    @cached_property
    def _changed_whole(self) -> list[str]:
        merge = self._merge
        changed = set(merge.changed) - self._targets.keys()
        return [name for name in merge.names if name in changed or merge.ties.get(name) in changed]

    @cached_property
    def _copied(self) -> list[str]:
        """The modules that PEFT is to copy, which leaves the base as it is. One with others in it cannot be."""
        holders = {_module_of(self._module(name)) for name in self._merge.names}
        modules = (self._module(name) for name in self._changed_whole if not self._is_linear_bias(name))
        return [module for module in dict.fromkeys(modules) if module and not _is_within(holders, module)]

    @cached_property
    def _whole(self) -> dict[str, str]:
        """The merge's name for each key. A module that is copied needs all its tensors."""
        wanted, wrapped = set(self._changed_whole), set(map(self._module, self._targets))
        held = {}
        for name, loaded in self._loaded.items():
            module, _, own = loaded.rpartition(".")
            if name in wanted or module in self._copied:
                key = f"{module}.base_layer.{own}" if module in wrapped else as_parametrized(loaded)
                held[KEY_PREFIX + key] = name
        return held

    def _module(self, name: str) -> str:
        return _module_of(self._loaded[name])

    def _is_linear_bias(self, name: str) -> bool:
        weight = f"{_module_of(name)}.weight"
        return name.endswith(".bias") and weight in self._merge.tensors and self._is_linear(weight)

    def _is_linear(self, name: str) -> bool:
        """A table that a name does not give away is truncated like a linear layer, but is written whole."""
        if not self._merge.can_factor(name):
            return False
        return not self._skeleton or type(self._skeleton.get_submodule(self._module(name))) in (nn.Linear, nn.Conv1d)


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _is_within(modules: set[str], outer: str) -> bool:
    return any(f"{module}.".startswith(f"{outer}.") for module in modules)
