"""References, as users write them, become checkpoints."""

from pathlib import Path

import torch

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.deltas.adapter_files import declared_base, is_adapter
from evomerge.checkpoints.deltas.delta import DeltaCheckpoint
from evomerge.checkpoints.deltas.lora import LoraCheckpoint
from evomerge.checkpoints.deltas.own_adapter import MakingWay, WithOwnAdapter, has_own_adapter
from evomerge.checkpoints.deltas.task_vector import TaskVectorCheckpoint, read_header
from evomerge.checkpoints.folders import WEIGHT_NAMES
from evomerge.checkpoints.sources import HUB_ID, Source, locate, open_source, source_at_hand, split_adapter
from evomerge.checkpoints.stored import StoredCheckpoint
from evomerge.errors import InputError


class ModelLoader:
    """Turns references into checkpoints, and opens each only once.

    An adapter or a task vector applies to `base`, or without one to the model that it names itself.
    `format` is that of the recipe. In 1, an adapter of one name of a tied weight changes both.
    """

    def __init__(self, base: str | None = None, format: int = 2) -> None:
        self._base = base
        self._in_place = format == 1
        self._opened: dict[str, Checkpoint] = {}
        self._stored: list[StoredCheckpoint] = []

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
        if not header and (not is_adapter(source) or has_own_adapter(source)):
            return self._store(source, self._is_base(reference))
        base = self._base_for(reference)
        if header:
            base = base or self._own_base(source, "task vector", header.base.reference)
            return TaskVectorCheckpoint(base, source.path, header)
        if base is None or isinstance(base, DeltaCheckpoint):
            base = self._own_base(source, "adapter", declared_base(source))
        else:
            _refuse_other_base(source, base)
        return self._adapted(base, source)

    def _store(self, source: Source, is_base: bool) -> Checkpoint:
        self._stored.append(StoredCheckpoint(source, self._stored, is_base))
        if is_adapter(source) and has_own_adapter(source):
            return WithOwnAdapter(self._stored[-1], source, self._in_place)
        return self._stored[-1]

    def _adapted(self, base: Checkpoint, adapter: Source) -> Checkpoint:
        base = MakingWay(base, adapter) if isinstance(base, WithOwnAdapter) else base
        return LoraCheckpoint(base, adapter, self._in_place)

    def _is_base(self, reference: str) -> bool:
        """Whether it is the base or its first part, as `A` is of `A+B`."""
        return bool(self._base and f"{locate(self._base, [Path.cwd()])}+".startswith(f"{reference}+"))

    def _base_for(self, reference: str) -> Checkpoint | None:
        return self(self._base) if self._base and not self._is_base(reference) else None

    def _apply(self, change: Source, base: Checkpoint) -> Checkpoint:
        if header := read_header(change.path):
            return TaskVectorCheckpoint(base, change.path, header, any_base=True)
        if not is_adapter(change):
            raise InputError(
                f"{change.label}: no adapter_config.json. After `+`, name a LoRA adapter's folder or a task vector."
            )
        return self._adapted(base, change)

    def _own_base(self, change: Source, kind: str, declared: str | None) -> Checkpoint:
        remedy = f"Name the model that it applies to, as BASE+{change.label}."
        if not declared:
            raise InputError(f"{change.label}: this {kind} does not name its base. {remedy}")
        try:
            return self._store(open_source(declared), is_base=True) if is_adapter(change) else ModelLoader()(declared)
        except (InputError, RecursionError):  # Two task vectors may have come to name each other.
            raise InputError(f"{change.label}: this {kind}'s base, '{declared}', cannot be found. {remedy}") from None


def _refuse_other_base(adapter: Source, base: Checkpoint) -> None:
    """The base that an adapter names is often a path on another machine, so it is never downloaded."""
    declared = declared_base(adapter)
    if not declared:
        return
    source = source_at_hand(declared)
    if source and source.path.resolve() == base.folder:
        return
    if source and any(map(source.fetch, WEIGHT_NAMES)):
        is_other, finding = not _same_weights(StoredCheckpoint(source), base), "whose weights are not those of"
    else:
        is_other, finding = _is_other_repository(declared, base), "which is another repository than"
    if is_other:
        raise InputError(
            f"{adapter.label} was trained on {declared}, {finding} the base, {base.label}. "
            f"Say which model it applies to: write {declared}+{adapter.label} or {base.label}+{adapter.label}."
        )


def _is_other_repository(declared: str, base: Checkpoint) -> bool:
    """A copy of a hub model, by another owner or in a folder, usually keeps the name."""
    own = base.source.repository if isinstance(base, StoredCheckpoint) else None
    other = HUB_ID.fullmatch(declared)
    return bool(own and other and Path(own).name.lower() != Path(other["repository"]).name.lower())


def _same_weights(a: Checkpoint, b: Checkpoint) -> bool:
    """Up to rounding: a half-precision copy is the same base."""
    return all(
        a.info(name).shape == b.info(name).shape
        and torch.allclose(a.read(name).float(), b.read(name).float(), rtol=2**-7, atol=1e-7)
        for name in sorted(a.tensors.keys() & b.tensors.keys())
    )
