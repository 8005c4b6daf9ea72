"""Putting a model in its place, whole or not at all, and over nothing that is someone else's."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.destination import CARD_NAME, LORA, RECORD_NAME, Destination, write_companions, write_weights
from evomerge.checkpoints.earlier_records import predates_ledgers, unchanged_files
from evomerge.checkpoints.private import blank_gguf_paths, remove_private
from evomerge.errors import InputError, RunError
from evomerge.files import hash_file, staged, sync
from evomerge.ledger import Ledger


def ledger_of(out: Path | Destination, known: Mapping[str, str] | None = None) -> Ledger:
    """A model's record is its ledger. `known` has the hashes of further files that evomerge wrote."""
    out = _destination(out)
    if not out.record_path.exists():
        return Ledger(_home(out), None, known)
    return Ledger(_home(out), out.record_path, {**unchanged_files(out), **(known or {})})


def check_destination(out: Path | Destination, inputs: Iterable[Path], overwrite: bool) -> None:
    """Refuse a destination at which writing would destroy something."""
    out = _destination(out)
    path = out.path
    _check_inputs_are_spared(out, list(inputs))
    if not path.exists():
        return
    if out.is_file:
        if path.is_dir():
            raise InputError(f"{path} is a folder, but its name is that of a file. Choose another name.")
        if not overwrite:
            raise InputError(f"{path} already exists. Choose a new name, or replace it with --overwrite.")
        return
    if not path.is_dir():
        raise InputError(f"{path} is a file. Name a folder to write the model in.")
    if not predates_ledgers(out) and (foreign := ledger_of(out).would_lose(path)):
        latest = max(foreign, key=lambda entry: entry.lstat().st_mtime_ns)
        raise InputError(
            f"{path} holds files that were edited or that evomerge did not write, such as {latest.name}. "
            "Choose a new folder, or move them away."
        )
    if any(path.iterdir()) and not overwrite:
        raise InputError(f"{path} already holds a model. Choose a new folder, or replace it with --overwrite.")


def write_checkpoint(
    checkpoint: Checkpoint,
    out: Path | Destination,
    record: Callable[[], Mapping[str, Any]] | None = None,
    metadata: Mapping[str, str] | None = None,
    card: str | None = None,
) -> None:
    """Replace `out`, whole or not at all. What is there is set aside if evomerge did not write it.

    `record` is called once every tensor is written, and may raise to abandon the output. Its result is stored as
    JSON at the destination's `record_path`. `metadata` goes in the header of safetensors files, and `card` in a
    folder's README.md.
    """
    out = _destination(out)
    format = out.format_for(checkpoint)
    _check_inputs_are_spared(out, checkpoint.files)
    before = _stamps(out.path)
    try:
        with staged(out.path) as new:
            _write_files(checkpoint, out, format, new, metadata or {})
            if card and not out.is_file:
                (new / CARD_NAME).write_text(card, encoding="utf-8")
            content = record() if record else None
            hashes = _make_public(out, format, new)
            if record and not out.is_file:
                Ledger(new, new / RECORD_NAME).note(hashes, content)
            elif record:
                Ledger(new.parent, new.with_suffix(".json")).note(hashes, content)
            sync(new)
            if _stamps(out.path) not in (before, {}):
                raise InputError(f"{out.path} has changed during the merge, and is left as it is. Choose a new name.")
            _make_way(out, new)
            if record and out.is_file:
                new.with_suffix(".json").replace(out.record_path)
        if not record:
            Ledger(_home(out)).note(hashes)
    except OSError as error:
        raise _unwritten(out, error) from None


def write_scratch(checkpoint: Checkpoint, out: Destination, metadata: Mapping[str, str] | None = None) -> None:
    """For a model at a new, temporary path. It is not hashed, synced or cleared of what is private."""
    try:
        with staged(out.path, durable=False) as new:
            _write_files(checkpoint, out, out.format_for(checkpoint), new, metadata or {})
    except OSError as error:
        raise _unwritten(out, error) from None


def _write_files(checkpoint: Checkpoint, out: Destination, format: str, new: Path, metadata: Mapping[str, str]) -> None:
    if not out.is_file:
        new.mkdir()
        if format in ("safetensors", "pytorch", "espnet", LORA):
            write_companions(checkpoint, new)
    write_weights(checkpoint, out, format, new, metadata)


def _make_public(out: Destination, format: str, new: Path) -> dict[str, str]:
    """Returns the hashes of the finished files, by the names that they will have."""
    if format == "gguf":
        blank_gguf_paths(new if out.is_file else next(new.glob("*.gguf")))
    if out.is_file:
        return {out.path.name: hash_file(new)}
    remove_private(new)
    return {file.name: hash_file(file) for file in new.iterdir()}


def _make_way(out: Destination, new: Path) -> None:
    ledger = ledger_of(out)
    aside = ledger.make_way(out.path, new)
    if not out.is_file:
        return
    # A file's record goes where the file goes.
    if aside and out.record_path.exists() and not Destination(aside).record_path.exists():
        out.record_path.rename(Destination(aside).record_path)
    ledger.vacate(out.record_path)


def _home(out: Destination) -> Path:
    return out.path.parent if out.is_file else out.path


def _unwritten(out: Destination, error: OSError) -> RunError:
    cause = error.strerror or error
    return RunError(f"{out.path} could not be written ({cause}). Free some disk space, and try again.")


def _stamps(path: Path) -> dict[Path, int]:
    return {entry: entry.lstat().st_mtime_ns for entry in ([path] if path.is_file() else path.glob("*"))}


def _destination(out: Path | Destination) -> Destination:
    return out if isinstance(out, Destination) else Destination(out)


def _check_inputs_are_spared(out: Destination, inputs: Iterable[Path]) -> None:
    path = out.path.resolve()
    for file in inputs:
        if not out.is_file:
            # A hub snapshot's files are links, so both a file and the folder that names it count.
            if path.is_dir() and any(place.resolve().is_relative_to(path) for place in (file, file.parent)):
                raise InputError(f"{out.path} holds one of the models being merged. Choose another folder.")
        elif path.exists() and file.exists() and path.samefile(file):
            raise InputError(f"{out.path} is one of the models being merged. Choose another name.")
        elif path == file.parent.resolve() / "model.safetensors" and path.with_name("config.json").exists():
            raise InputError(f"{out.path} would hide the weights of a model being merged. Choose another name.")
