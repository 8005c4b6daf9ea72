"""A base with a PEFT LoRA or AdaLoRA adapter, merged one tensor at a time as it is read."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any

from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint, LowRank
from evomerge.checkpoints.deltas.adapter_files import adapter_files, config_path
from evomerge.checkpoints.deltas.adapter_keys import as_peft_saves
from evomerge.checkpoints.deltas.delta import DeltaCheckpoint
from evomerge.checkpoints.deltas.lora_config import MERGE_IN_PEFT, read_lora_config
from evomerge.checkpoints.deltas.lora_planner import LoraPlanner
from evomerge.checkpoints.deltas.lora_steps import AddProduct, Step
from evomerge.checkpoints.deltas.nesting import AsInAdapter
from evomerge.checkpoints.family import Companions
from evomerge.checkpoints.formats.weight_files import WeightFile
from evomerge.checkpoints.head_rows import with_own_vocabulary
from evomerge.checkpoints.sources import Source
from evomerge.errors import InputError
from evomerge.files import hash_values
from evomerge.tensors.engine import fixed_order


class LoraCheckpoint(DeltaCheckpoint):
    """A base model with an adapter applied to it."""

    def __init__(self, base: Checkpoint, adapter: Source, in_place: bool = False) -> None:
        """With `in_place`, a change to one name of a tied weight reaches the other, as in PEFT's merge."""
        super().__init__(base)
        self.label = adapter.label
        self._in_place = in_place
        self._adapter = adapter
        path = config_path(adapter)
        self._options = read_lora_config(path)
        # PEFT goes by the layer's class, whatever the option says. The base's files do not show the class.
        if self._options.fan_in_fan_out and base.family.is_transposed is not False:
            raise InputError(f"{path}: `fan_in_fan_out` is set, and the base may be transposed. {MERGE_IN_PEFT}")

    def companions(self) -> Companions:
        return self._own_companions

    @cached_property
    def _own_companions(self) -> Companions:
        """Kept, since a worker on another node cannot search the adapter's folder."""
        return with_own_vocabulary(self._origin, config_path(self._adapter).parent)

    def read(self, name: str) -> Tensor:
        tensor = self._origin.read(name)
        for step in self._changes[name]:
            with fixed_order():
                tensor = step.apply(tensor, self._held)
        return tensor

    def low_rank(self, name: str) -> LowRank | None:
        match self._changes.get(name):
            case (AddProduct(a, b, scale, None, False),) if self._held[a].ndim == 2:
                return LowRank(self._origin, self._held[b], self._held[a], scale)
        return None

    def identity(self, name: str) -> str:
        if not self._changes[name]:
            return self._origin.identity(name)
        return hash_values(
            self._origin.identity(name), self._file.digest, [asdict(step) for step in self._changes[name]]
        )

    @cached_property
    def _file(self) -> WeightFile:
        return WeightFile(adapter_files(self._adapter)[1])

    @cached_property
    def _held(self) -> Mapping[str, Tensor]:
        keys = as_peft_saves(self._file.tensors, self._origin.tensors, self._file.path)
        return {key: self._file.tensors[own] for own, key in keys.items()}

    @cached_property
    def _changes(self) -> Mapping[str, tuple[Step, ...]]:
        base = AsInAdapter(self._origin, self._held)
        changes = LoraPlanner(base, self._file.path, self._held, self._options).plan(self._in_place)
        return {name: changes[spelling] for name, spelling in base.spellings.items()}

    def __getstate__(self) -> dict[str, Any]:
        """Another process maps the file for itself."""
        return {key: value for key, value in vars(self).items() if key != "_held"}
