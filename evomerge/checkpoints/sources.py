"""Where a model's files are: on this machine, perhaps under a registered name, or on the Hugging Face Hub."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from glob import escape
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

from evomerge.checkpoints.formats.espnet_config import CONFIG_NAME
from evomerge.checkpoints.hub import download
from evomerge.checkpoints.names import NAME, model_files, read_names
from evomerge.checkpoints.runs.trainer import model_of_run
from evomerge.errors import InputError, suggest
from evomerge.files import find_path

HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
_SMALL_FILES = ["*.json", "merges.txt", "vocab.txt", "chat_template.jinja", "*.model"]
_WEIGHT_FILES = ("*.safetensors", "*.pt", "*.pth", "*.bin", "*.ckpt", "*.gguf", "*.nemo")


@dataclass(frozen=True)
class Source:
    """The place of a model's files on this machine."""

    label: str
    path: Path
    """A folder, or a bare file of weights."""

    repository: str | None = None
    """Set if `path` is a snapshot of this hub repository, whose large files may not be there yet."""

    @property
    def pinned(self) -> str:
        """A reference that a later commit to the hub does not change."""
        return f"{self.repository}@{self.path.name}" if self.repository else self.label

    def fetch(self, name: str) -> Path | None:
        """A file of the folder, downloaded if need be. None if there is no such file."""
        if self.repository and not os.path.exists(self.path / name):
            download(self.label, self.repository, revision=self.path.name, patterns=[escape(name)])
        return self.path / name if os.path.isfile(self.path / name) else None

    def matching(self, pattern: str, fetch: bool = False) -> list[Path]:
        """The folder's files with such names, but for hidden ones. With `fetch`, they are downloaded if need be."""
        if fetch and self.repository:
            download(self.label, self.repository, revision=self.path.name, patterns=[pattern])
        return [path for path in sorted(self.path.glob(pattern)) if not path.name.startswith(".")]


def locate(reference: str, folders: Sequence[Path]) -> str:
    """A reference that means the same in any directory: an absolute path found from one of `folders`, or a hub id.

    A registered name gives way to a path, and becomes what it stands for. `BASE+ADAPTER` has both its parts located.
    A Trainer's folder without final weights becomes one of its checkpoints.
    """
    path = find_path(reference, folders)
    if path and path.is_dir():
        path = model_of_run(path)
    # A folder of data is often named like the model that was trained on it, and must not hide that.
    holds_model = path is not None and (path.is_file() or bool(model_files(path)))
    names = read_names() if NAME.fullmatch(reference) and not holds_model else {}
    if reference in names:
        return names[reference].checked_reference(reference)
    if path:
        # A recipe's `exp` is often a link to another disk, from which its other files could not be found.
        linked = Path(os.path.abspath(path))
        config = (linked if path.is_dir() else linked.parent) / CONFIG_NAME
        if config.is_file() and linked.resolve() == path.resolve():
            return str(linked)
        # A link to a file keeps its name: in the hub's cache, the target has no suffix and no config beside it.
        return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
    if parts := split_adapter(reference):
        return "+".join(locate(part, folders) for part in parts)
    remedy = "Correct the path, or give a hub id such as openai/whisper-tiny."
    if HUB_ID.fullmatch(reference) and not any(fnmatch(reference, pattern) for pattern in _WEIGHT_FILES):
        # Beside a folder of its owner's name, it is more likely a mistyped path, which is not sent to the hub.
        looks_local = any(os.path.isdir(folder / reference.partition("/")[0]) for folder in folders)
        if not looks_local or "@" in reference or source_at_hand(reference):
            return reference
        remedy = f"Correct the path, or if it is a hub id, write {reference}@main."
    if names and not any(fnmatch(reference, pattern) for pattern in _WEIGHT_FILES):
        remedy = f"Nor is it a registered name. {suggest(reference, names)}"
    places = " or ".join(dict.fromkeys(str(folder.resolve()) for folder in folders))
    raise InputError(f"there is no file or folder '{reference}' (looked from {places}). {remedy}")


def split_adapter(reference: str) -> tuple[str, str] | None:
    """The parts of `BASE+ADAPTER`. A plus sign in the name of an existing path does not split it."""
    if "+" not in reference or os.path.exists(reference):
        return None
    cuts = [(reference[:at], reference[at + 1 :]) for at, sign in enumerate(reference) if sign == "+"]
    cuts = [cut for cut in cuts if all(cut)]
    return max(cuts, key=lambda cut: [os.path.exists(part) for part in reversed(cut)], default=None)


def open_source(reference: str) -> Source:
    """Find a model. Of a hub repository, only the configuration and tokenizer are downloaded."""
    reference = locate(reference, [Path.cwd()])
    if Path(reference).is_absolute():
        return Source(reference, Path(reference))
    repository, _, revision = reference.partition("@")
    return Source(reference, download(reference, repository, revision or None, _SMALL_FILES), repository)


def source_at_hand(reference: str) -> Source | None:
    """The model if this machine already has it. The hub is not asked."""
    if os.path.isdir(reference):
        return Source(reference, Path(reference))
    repository, _, revision = reference.partition("@")
    try:
        path = snapshot_download(
            repository, revision=revision or None, local_files_only=True, allow_patterns="config.json"
        )
    except (OSError, HFValidationError):
        return None
    return Source(reference, Path(path))
