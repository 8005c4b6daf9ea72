"""Where a model is written, in which format, and the files of each format."""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.formats.nemo_archives import write_nemo
from evomerge.checkpoints.formats.openai_whisper import write_openai
from evomerge.checkpoints.formats.pytorch_files import write_pytorch
from evomerge.checkpoints.formats.shards import write_safetensors, write_shards
from evomerge.errors import InputError, suggest
from evomerge.files import write_json

_log = logging.getLogger("evomerge")

RECORD_NAME = "evomerge.json"
CARD_NAME = "README.md"
LORA = "lora"
_NAME_IN_FOLDER = {
    "safetensors": "model.safetensors",
    "pytorch": "pytorch_model.bin",
    "openai": "model.pt",
    "gguf": "model.gguf",
    "espnet": "model.pth",
    "nemo": "model.nemo",
    LORA: "adapter_model.safetensors",
}
_SUFFIX_FORMATS = {
    ".safetensors": ("safetensors",),
    ".pt": ("pytorch", "openai"),
    ".pth": ("pytorch", "openai"),
    ".gguf": ("gguf",),
    ".nemo": ("nemo",),
}


@dataclass(frozen=True)
class Destination:
    """Where a model is written: one file if the path ends like a file of weights, and otherwise a folder."""

    path: Path
    format: str | None = None
    """safetensors, pytorch, openai, gguf, espnet, nemo or lora. None goes by the path and by how the reference lies."""

    max_shard_gib: float = 5.0

    def __post_init__(self) -> None:
        if self.format is not None and self.format not in _NAME_IN_FOLDER:
            raise InputError(f"there is no format '{self.format}'. {suggest(self.format, _NAME_IN_FOLDER)}")
        if self.format in ("espnet", LORA) and self.is_file:
            raise InputError(f"{self.path}: the format {self.format} is a folder. Name one.")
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
        inherited = stored in self._formats and (self.is_file or stored in ("gguf", "nemo"))
        chosen = self.format or (stored if inherited else self._formats[0])
        if chosen == "gguf" and stored != "gguf":
            raise InputError(
                f"{self.path}: GGUF is written only from a reference that is a GGUF file, whose metadata it takes. "
                "Write a folder, and convert that with the script of the program that is to run it."
            )
        if chosen == "nemo":
            _check_archive(checkpoint, self.path)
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


def _check_archive(checkpoint: Checkpoint, path: Path) -> None:
    if checkpoint.stored_as.format != "nemo":
        raise InputError(
            f"{path}: a NeMo archive takes its config and tokenizer from the reference. "
            "Add a `reference` that is a .nemo file."
        )
    if {name: info.shape for name, info in checkpoint.tensors.items()} != checkpoint.stored_as.shapes:
        raise InputError(
            f"{path}: the merge has other layers or widths than the config in {checkpoint.stored_as.path} describes. "
            "Write one .pt file instead, and load it into a model with a config to match."
        )


def write_weights(
    checkpoint: Checkpoint, out: Destination, format: str, staged: Path, metadata: Mapping[str, str]
) -> None:
    """`staged` is the file or folder that will become the destination."""
    path = staged if out.is_file else staged / _NAME_IN_FOLDER[format]
    storage = checkpoint.stored_as
    for_transformers = storage.format == "openai" and not out.is_file
    names = {name: name if for_transformers else storage.spell(name) for name in checkpoint.tensors}
    if format == "openai":
        write_openai(checkpoint, path)
    elif format == "gguf":
        from evomerge.checkpoints.formats.gguf_files import write_gguf  # The package is slow to import.

        write_gguf(checkpoint, names, path)
    elif format == "nemo":
        write_nemo(checkpoint, names, path)
    elif format in ("pytorch", "espnet"):
        # A folder leaves out its tied head, which `load_state_dict` would miss.
        heads = {name: name for name in checkpoint.ties if name not in names} if checkpoint.folder else {}
        write_pytorch(checkpoint, names | heads, path)
    elif out.is_file or format == LORA:
        write_safetensors(checkpoint, names, path, metadata)
    else:
        write_shards(checkpoint, names, path.parent, metadata, out.max_shard_gib * 2**30)


def write_companions(checkpoint: Checkpoint, folder: Path) -> None:
    config, companions = checkpoint.family.exported(checkpoint.config, checkpoint.companions())
    if config:
        write_json(folder / "config.json", config)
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
