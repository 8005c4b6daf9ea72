"""Writing a checkpoint as a model folder or as one file, a tensor at a time."""

import logging
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from evomerge.checkpoints.card_file import is_own_card, write_card
from evomerge.checkpoints.checkpoint import COMPANIONS, Checkpoint
from evomerge.checkpoints.espnet_config import BUNDLE_NAMES
from evomerge.checkpoints.openai_whisper import write_openai
from evomerge.checkpoints.pytorch_files import write_pytorch
from evomerge.checkpoints.runtime_files import with_runtime_files
from evomerge.checkpoints.shards import write_safetensors, write_shards
from evomerge.errors import InputError, RunError, suggest
from evomerge.files import staged, write_json

_log = logging.getLogger("evomerge")

RECORD_NAME = "evomerge.json"
_NAME_IN_FOLDER = {
    "safetensors": "model.safetensors",
    "pytorch": "pytorch_model.bin",
    "openai": "model.pt",
    "gguf": "model.gguf",
    "espnet": "model.pth",
}
_SUFFIX_FORMATS = {
    ".safetensors": ("safetensors",),
    ".pt": ("pytorch", "openai"),
    ".pth": ("pytorch", "openai"),
    ".gguf": ("gguf",),
}
_WEIGHTS = (
    ("model.safetensors", "model-?????-of-?????.safetensors"),
    ("pytorch_model.bin", "pytorch_model-?????-of-?????.bin"),
    ("model.pt",),
    ("model.gguf",),
    ("model.pth",),
)
_BESIDE_WEIGHTS = (*COMPANIONS, *BUNDLE_NAMES, RECORD_NAME, "config.json", "*.index.json", "adapter.*.safetensors")


@dataclass(frozen=True)
class Destination:
    """A path that ends in .safetensors, .pt, .pth or .gguf is one file; any other is a folder."""

    path: Path
    format: str | None = None
    """safetensors, pytorch, openai, gguf or espnet. None chooses by the path and by how the reference is stored."""

    max_shard_gib: float = 5.0

    def __post_init__(self) -> None:
        if self.format is not None and self.format not in _NAME_IN_FOLDER:
            raise InputError(f"there is no format '{self.format}'. {suggest(self.format, _NAME_IN_FOLDER)}")
        if self.format == "espnet" and self.is_file:
            raise InputError(f"{self.path}: the format espnet is a folder. Name one, or leave out --format.")
        if self.format and self.format not in self._formats:
            suffix = next(suffix for suffix, formats in _SUFFIX_FORMATS.items() if self.format in formats)
            raise InputError(f"{self.path} is no name for the format {self.format}. End it in {suffix}.")
        if not self.max_shard_gib > 0:
            raise InputError(f"--max-shard-gib is {self.max_shard_gib}. Give a size above 0.")

    @property
    def is_file(self) -> bool:
        return self.path.suffix.lower() in _SUFFIX_FORMATS

    @property
    def record_path(self) -> Path:
        return self.path.with_name(f"{self.path.name}.{RECORD_NAME}") if self.is_file else self.path / RECORD_NAME

    def format_for(self, checkpoint: Checkpoint) -> str:
        stored = checkpoint.stored_as.format
        if not self.is_file and (checkpoint.espnet or self.format == "espnet"):
            _check_bundle(checkpoint, self.path)
            if self.format in (None, "espnet"):
                return "espnet"
        # OpenAI's form carries over only to a file: a folder is expected to be one that Transformers loads.
        inherited = stored in self._formats and (self.is_file or stored == "gguf")
        chosen = self.format or (stored if inherited else self._formats[0])
        if chosen == "gguf" and stored != "gguf":
            raise InputError(
                f"{self.path}: GGUF is written only from a reference that is a GGUF file, whose metadata it takes. "
                "Write a folder, and convert that with the script of the program that is to run it."
            )
        return chosen

    @property
    def _formats(self) -> tuple[str, ...]:
        return _SUFFIX_FORMATS.get(self.path.suffix.lower(), tuple(_NAME_IN_FOLDER))


def _check_bundle(checkpoint: Checkpoint, folder: Path) -> None:
    """ESPnet loads whichever tensors fit its config, and says nothing of the others."""
    if not checkpoint.espnet:
        raise InputError(f"{folder}: the format espnet needs a `reference` that is a .pth file with its config.yaml.")
    if {name: info.shape for name, info in checkpoint.tensors.items()} != checkpoint.stored_as.shapes:
        raise InputError(
            f"{folder}: the merge has other layers or widths than {checkpoint.espnet.path} describes. "
            "Write one .pth file instead of a folder, and edit a copy of the config to match."
        )
    checkpoint.espnet.files()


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
                    _write_companions(checkpoint, new)
                if card:
                    write_card(new, card)
            _write_weights(
                checkpoint, out, format, new if out.is_file else new / _NAME_IN_FOLDER[format], metadata or {}
            )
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


def _write_weights(
    checkpoint: Checkpoint, out: Destination, format: str, path: Path, metadata: Mapping[str, str]
) -> None:
    storage = checkpoint.stored_as
    for_transformers = storage.format == "openai" and not out.is_file
    names = {name: name if for_transformers else storage.spell(name) for name in checkpoint.tensors}
    if format == "openai":
        write_openai(checkpoint, path)
    elif format == "gguf":
        from evomerge.checkpoints.gguf_files import write_gguf  # The package is slow to import.

        write_gguf(checkpoint, names, path)
    elif format in ("pytorch", "espnet"):
        # A folder leaves out its tied head, which `load_state_dict` would miss.
        heads = {name: name for name in checkpoint.ties if name not in names} if checkpoint.folder else {}
        write_pytorch(checkpoint, names | heads, path)
    elif out.is_file:
        write_safetensors(checkpoint, names, path, metadata)
    else:
        write_shards(checkpoint, names, path.parent, metadata, out.max_shard_gib * 2**30)


def _write_companions(checkpoint: Checkpoint, folder: Path) -> None:
    if checkpoint.config:
        write_json(folder / "config.json", checkpoint.config)
    companions = checkpoint.companions()
    if checkpoint.config.get("model_type") == "whisper":
        companions = with_runtime_files(companions)
    for name, content in companions.items():
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
        else:
            shutil.copyfile(content, folder / name)
    if checkpoint.stored_as.format == "openai" and not companions:
        _log.warning(
            "An OpenAI file has no tokenizer or generation config, so this folder has none. "
            "To get them, make a Whisper folder of the same size the `reference`."
        )
