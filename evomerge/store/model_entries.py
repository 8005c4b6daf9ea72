"""What a model's own files say about it: its kind, its hashes and its parents."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from evomerge.checkpoints.deltas.adapter_files import adapter_files, declared_base, is_adapter
from evomerge.checkpoints.deltas.task_vector import read_header
from evomerge.checkpoints.destination import RECORD_NAME, Destination
from evomerge.checkpoints.formats.weight_files import WeightFile
from evomerge.checkpoints.names import Entry, FileHash, Kind, Origin, model_files
from evomerge.checkpoints.sources import Source, open_source, split_adapter
from evomerge.checkpoints.stored import StoredCheckpoint
from evomerge.errors import InputError
from evomerge.files import find_path, read_json


class _MergedParent(BaseModel):
    """A parent in a merge's record, with the hashes of its files."""

    name: str
    files: dict[str, str]


class _MergeRecord(BaseModel):
    """The part of a merge's `evomerge.json` that lists its parents."""

    format: Literal[1]
    parents: list[_MergedParent]


def describe(reference: str) -> Entry:
    """Of a located reference. An adapter or a task vector is described without its base, which may be elsewhere."""
    if parts := split_adapter(reference):
        base, change = map(describe, parts)
        return Entry(
            reference=f"{base.reference}+{change.reference}",
            kind=change.kind,
            weights=sorted(base.weights + change.weights),
            files=base.files | change.files,
            folders=base.folders + change.folders,
            parents=[Origin(relation="base", reference=base.reference, weights=base.weights)],
            added=change.added,
        )
    source = open_source(reference)
    kind, weights, others, parents = _inspect(source)
    folders = [source.path] if source.path.is_dir() and not source.repository else []
    files = [] if source.repository else [*weights, *others, *(f for folder in folders for f in model_files(folder))]
    return Entry(
        reference=source.pinned,
        kind=kind,
        weights=sorted(FileHash.of(file).sha256 for file in weights),
        files={str(file): FileHash.of(file) for file in sorted(files)},
        folders=list(map(str, folders)),
        parents=parents,
        added=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def _inspect(source: Source) -> tuple[Kind, list[Path], list[Path], list[Origin]]:
    """Its kind, its weight files, other files that it needs, and its parents."""
    if header := read_header(source.path):
        base = Origin(relation="base", reference=header.base.reference, weights=header.base.weights)
        return "task vector", [source.path], [], [base]
    if is_adapter(source):
        config, weights = adapter_files(source)
        if not WeightFile(weights).tensors:
            raise InputError(f"{weights} holds no tensors. Save the adapter again.")
        declared = declared_base(source)
        if declared and (path := find_path(declared, [Path.cwd()])):
            declared = str(path.resolve())
        return "adapter", [weights], [config], [Origin(relation="base", reference=declared)] if declared else []
    files, parents = list(StoredCheckpoint(source).files), _merged_parents(source.path)
    return "merge" if parents else "model", files, [], parents


def _merged_parents(model: Path) -> list[Origin]:
    path = model / RECORD_NAME if model.is_dir() else Destination(model).record_path
    if not path.is_file():
        return []
    try:
        record = _MergeRecord.model_validate(read_json(path))
    except ValidationError:
        raise InputError(
            f"{path} is damaged, or from a newer evomerge. Upgrade evomerge, or move the file away and use --parent."
        ) from None
    return [Origin(relation="merged", reference=p.name, weights=sorted(p.files.values())) for p in record.parents]
