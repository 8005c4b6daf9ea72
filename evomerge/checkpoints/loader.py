"""References, as users write them, become checkpoints."""

import torch

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.lora import LoraCheckpoint, declared_base, is_adapter
from evomerge.checkpoints.sources import Source, open_source, source_at_hand, split_adapter
from evomerge.checkpoints.stored import WEIGHT_NAMES, StoredCheckpoint
from evomerge.errors import InputError


class ModelLoader:
    """Opens each reference once. An adapter applies to `base`, or without one to the model that it names itself."""

    def __init__(self, base: str | None = None) -> None:
        self._base = base
        self._opened: dict[str, Checkpoint] = {}

    def __call__(self, reference: str) -> Checkpoint:
        if reference not in self._opened:
            self._opened[reference] = self._open(reference)
        return self._opened[reference]

    def _open(self, reference: str) -> Checkpoint:
        if parts := split_adapter(reference):
            adapter = open_source(parts[1])
            if not is_adapter(adapter):
                raise InputError(f"{adapter.label}: no adapter_config.json. After `+`, name a LoRA adapter's folder.")
            return LoraCheckpoint(self(parts[0]), adapter)
        source = open_source(reference)
        if not is_adapter(source):
            return StoredCheckpoint(source)
        if self._base not in (None, reference) and not isinstance(base := self(str(self._base)), LoraCheckpoint):
            _refuse_other_base(source, base)
            return LoraCheckpoint(base, source)
        return LoraCheckpoint(self._own_base(source), source)

    def _own_base(self, adapter: Source) -> Checkpoint:
        remedy = f"Name the model that it adapts, as BASE+{adapter.label}."
        declared = declared_base(adapter)
        if not declared:
            raise InputError(f"{adapter.label}: this adapter does not name its base. {remedy}")
        try:
            return StoredCheckpoint(open_source(declared))
        except InputError:
            raise InputError(f"{adapter.label}: this adapter's base, '{declared}', cannot be found. {remedy}") from None


def _refuse_other_base(adapter: Source, base: Checkpoint) -> None:
    """The base that an adapter names is often a path on another machine, so it counts only if it is at hand."""
    declared = declared_base(adapter)
    source = source_at_hand(declared) if declared else None
    if source is None or source.path.resolve() == base.folder or not any(map(source.fetch, WEIGHT_NAMES)):
        return
    if not _same_weights(StoredCheckpoint(source), base):
        raise InputError(
            f"{adapter.label} was trained on {declared}, whose weights are not those of the base, {base.label}. "
            f"Say which model it applies to: write {declared}+{adapter.label} or {base.label}+{adapter.label}."
        )


def _same_weights(a: Checkpoint, b: Checkpoint) -> bool:
    """Up to rounding: a half-precision copy is the same base."""
    return all(
        a.info(name).shape == b.info(name).shape
        and torch.allclose(a.read(name).float(), b.read(name).float(), rtol=2**-7, atol=1e-7)
        for name in sorted(a.tensors.keys() & b.tensors.keys())
    )
