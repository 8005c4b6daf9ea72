"""Putting a model in its place, whole or not at all, and over nothing that is someone else's."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from fnmatch import fnmatch
from pathlib import Path

from evomerge.checkpoints.card_file import is_own_card, write_card
from evomerge.checkpoints.checkpoint import COMPANIONS, Checkpoint
from evomerge.checkpoints.destination import RECORD_NAME, Destination, write_companions, write_weights
from evomerge.checkpoints.espnet_config import BUNDLE_NAMES
from evomerge.errors import InputError, RunError
from evomerge.files import staged, write_json

_WEIGHTS = (
    ("model.safetensors", "model-?????-of-?????.safetensors"),
    ("pytorch_model.bin", "pytorch_model-?????-of-?????.bin"),
    ("model.pt",),
    ("model.gguf",),
    ("model.pth",),
)
_BESIDE_WEIGHTS = (*COMPANIONS, *BUNDLE_NAMES, RECORD_NAME, "config.json", "*.index.json", "adapter.*.safetensors")


def foreign_entries(folder: Path) -> list[Path]:
    """What a folder holds beside one model's files. Weights in a second format are someone's conversion."""
    own = (*_weight_patterns(folder), *_BESIDE_WEIGHTS)
    return [
        entry
        for entry in sorted(folder.glob("*"))
        if entry.is_dir() or not (is_own_card(entry) or any(fnmatch(entry.name, pattern) for pattern in own))
    ]


def weight_files(folder: Path) -> list[Path]:
    return sorted({file for pattern in _weight_patterns(folder) for file in folder.glob(pattern) if file.is_file()})


def _weight_patterns(folder: Path) -> tuple[str, ...]:
    return next((kind for kind in _WEIGHTS if any(f.is_file() for pattern in kind for f in folder.glob(pattern))), ())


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
    if foreign := foreign_entries(path):
        raise InputError(f"{path} holds other things than a model, such as {foreign[0].name}. Choose a new folder.")
    if any(path.iterdir()) and not overwrite:
        raise InputError(f"{path} already holds a model. Choose a new folder, or replace it with --overwrite.")


def write_checkpoint(
    checkpoint: Checkpoint,
    out: Path | Destination,
    record: Callable[[], object] | None = None,
    metadata: Mapping[str, str] | None = None,
    card: str | None = None,
) -> None:
    """Replace `out`, whole or not at all.

    `record` is called once every tensor is written, and may raise to abandon the output. Its result is stored as
    JSON at the destination's `record_path`. `metadata` goes in the header of safetensors files, and `card` in a
    folder's README.md.
    """
    out = _destination(out)
    format = out.format_for(checkpoint)
    _check_inputs_are_spared(out, checkpoint.files)
    before = _stamps(out.path)
    try:
        with ExitStack() as outputs:
            # Staged first, a file's record appears last.
            record_path = outputs.enter_context(staged(out.record_path)) if record and out.is_file else None
            new = outputs.enter_context(staged(out.path, durable=False))
            if not out.is_file:
                new.mkdir()
                if format in ("safetensors", "pytorch", "espnet"):
                    write_companions(checkpoint, new)
                if card:
                    write_card(new, card)
            write_weights(checkpoint, out, format, new, metadata or {})
            if record:
                write_json(record_path or new / RECORD_NAME, record())
            if _stamps(out.path) not in (before, {}):
                raise InputError(f"{out.path} has changed during the merge, and is left as it is. Choose a new name.")
        if not record:
            out.record_path.unlink(missing_ok=True)  # It would describe the file that was replaced.
    except OSError as error:
        cause = error.strerror or error
        raise RunError(f"{out.path} could not be written ({cause}). Free some disk space, and try again.") from None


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
