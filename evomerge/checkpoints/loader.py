"""References, as users write them, become checkpoints."""

from pathlib import Path

import torch

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.folders import WEIGHT_NAMES
from evomerge.checkpoints.lora import LoraCheckpoint, declared_base, is_adapter
from evomerge.checkpoints.sources import Source, locate, open_source, source_at_hand, split_adapter
from evomerge.checkpoints.stored import StoredCheckpoint
from evomerge.checkpoints.task_vector import TaskVectorCheckpoint, read_header
from evomerge.errors import InputError


class ModelLoader:
    """Opens each reference once.

    An adapter or a task vector applies to `base`, or without one to the model that it names itself.
    """

    def __init__(self, base: str | None = None) -> None:
        self._base = base
        self._opened: dict[str, Checkpoint] = {}

    def __call__(self, reference: str) -> Checkpoint:
        if reference not in self._opened:
            located = locate(reference, [Path.cwd()])
            self._opened[reference] = self._open(reference) if located == reference else self(located)
        return self._opened[reference]

    def _open(self, reference: str) -> Checkpoint:
        if parts := split_adapter(reference):
            return self._apply(open_source(parts[1]), self(parts[0]))
        source = open_source(reference)
        header = read_header(source.path)
        if not (header or is_adapter(source)):
            return StoredCheckpoint(source)
        base = self._base_for(reference)
        if header:
            base = base or _own_base(source, "task vector", header.base.reference)
            return TaskVectorCheckpoint(base, source.path, header)
        if base is None or isinstance(base, LoraCheckpoint | TaskVectorCheckpoint):
            return LoraCheckpoint(_own_base(source, "adapter", declared_base(source)), source)
        _refuse_other_base(source, base)
        return LoraCheckpoint(base, source)

    def _base_for(self, reference: str) -> Checkpoint | None:
        """None for the base itself and for its first part, as `A` is of `A+B`."""
        base = self._base and locate(self._base, [Path.cwd()])
        return self(base) if base and not f"{base}+".startswith(f"{reference}+") else None

    def _apply(self, change: Source, base: Checkpoint) -> Checkpoint:
        if header := read_header(change.path):
            return TaskVectorCheckpoint(base, change.path, header, any_base=True)
        if not is_adapter(change):
            raise InputError(
                f"{change.label}: no adapter_config.json. After `+`, name a LoRA adapter's folder or a task vector."
            )
        return LoraCheckpoint(base, change)


def _own_base(change: Source, kind: str, declared: str | None) -> Checkpoint:
    remedy = f"Name the model that it applies to, as BASE+{change.label}."
    if not declared:
        raise InputError(f"{change.label}: this {kind} does not name its base. {remedy}")
    try:
        return StoredCheckpoint(open_source(declared)) if is_adapter(change) else ModelLoader()(declared)
    except (InputError, RecursionError):  # Two task vectors may have come to name each other.
        raise InputError(f"{change.label}: this {kind}'s base, '{declared}', cannot be found. {remedy}") from None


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
