"""Where encoded audio lies. Making a recording touches no file."""

import os
import subprocess
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from evomerge.errors import InputError
from evomerge.files import find_path

AUDIO_SUFFIXES = (
    *(".3g2", ".3ga", ".3gp", ".3gpp", ".aac", ".aif", ".aifc", ".aiff", ".amr", ".asf", ".au", ".awb", ".caf"),
    *(".flac", ".m4a", ".m4b", ".mka", ".mkv", ".mov", ".mp3", ".mp4", ".oga", ".ogg", ".opus", ".rf64", ".sph"),
    *(".w64", ".wav", ".weba", ".webm", ".wma", ".wmv"),
)

Track = Path | bytes
"""An audio file, or the content of one."""

_COMMAND_SECONDS = 600
_KEPT_BYTES = 2**29
_kept: LRUCache[Hashable, tuple[Any, int]] = LRUCache(_KEPT_BYTES, lambda entry: min(entry[1], _KEPT_BYTES))
_keeping = threading.Lock()


class Unreadable(Exception):
    """A recording cannot be read. The message gives the cause and the remedy."""


def kept(key: Hashable, load: Callable[[], Any], size: Callable[[Any], int]) -> Any:
    """What `load` gives, from a memory cache of the latest. It is for what is costly and holds many clips."""
    with _keeping:
        if key not in _kept:
            _kept[key] = (value := load()), size(value)
        return _kept[key][0]


def stem_of(written: str) -> str:
    return os.path.splitext(written.replace("\\", "/").rpartition("/")[2])[0]


class Recording(ABC):
    """Encoded audio, wherever it is stored. Its `name` is one that a copy is likely to have too."""

    name: str

    @abstractmethod
    def __str__(self) -> str:
        """Where it is. No other recording gives the same."""

    @abstractmethod
    def size(self) -> int:
        """Of the file that holds it, which is looked for but not read."""

    @abstractmethod
    def tracks(self) -> Sequence[Track]:
        """The audio file, or several that are channels of one sound."""


class AudioFile(Recording):
    """A file that a manifest names, which is looked for in `folders` on first use."""

    def __init__(self, written: str, folders: Sequence[Path]) -> None:
        self.name = stem_of(written)
        self._written = written
        self._folders = folders

    @property
    def listing(self) -> tuple[str, Path]:
        """Tells files apart without asking the disk."""
        return self._written, self._folders[0]

    @cached_property
    def found(self) -> Path | None:
        return find_path(self._written, self._folders)

    @property
    def path(self) -> Path:
        if not self.found:
            raise Unreadable(f"there is no audio file {self}. Correct the path or `audio_folder`, or remove the line.")
        if not self.found.is_file():  # Opening a pipe would wait for ever.
            raise Unreadable(f"{self} is not a plain file. Correct the path, or remove the line.")
        return self.found

    def __str__(self) -> str:
        return str(self.found or self._folders[0] / self._written)

    def size(self) -> int:
        if not (size := self.path.stat().st_size):
            raise Unreadable(f"{self} is an empty file. Restore it, or remove the line.")
        return size

    def tracks(self) -> Sequence[Path]:
        return [self.path]


class Channels(Recording):
    """Several recordings that are the channels of one."""

    def __init__(self, parts: Sequence[Recording]) -> None:
        self.name = parts[0].name
        self._parts = parts

    def __str__(self) -> str:
        return " + ".join(map(str, self._parts))

    def size(self) -> int:
        return sum(part.size() for part in self._parts)

    def tracks(self) -> Sequence[Track]:
        return [track for part in self._parts for track in part.tracks()]


class Command(Recording):
    """A shell command that prints an audio file."""

    def __init__(self, name: str, command: str, folder: Path, place: str, allowed: bool) -> None:
        if not allowed:
            raise InputError(
                f"{place}: its audio comes from the shell command `{command:.200}`. If you trust this data, let its "
                "commands run with `allow_commands: true`, or --allow-commands."
            )
        self.name = name
        self._command = command
        self._folder = folder

    def __str__(self) -> str:
        return f"the output of `{self._command}` in {self._folder}"

    def size(self) -> int:
        return 0

    def tracks(self) -> Sequence[bytes]:
        return [kept(self, self._run, len)]

    def _run(self) -> bytes:
        try:
            done = subprocess.run(
                self._command,
                shell=True,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_COMMAND_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise Unreadable(f"`{self._command}` did not end in {_COMMAND_SECONDS} s. Try it by hand.") from None
        if done.returncode or not done.stdout:
            last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "no message"
            cause = f"status {done.returncode}: {last_line}"
            raise Unreadable(f"`{self._command}` gave no audio ({cause}). Try it by hand in {self._folder}.")
        return done.stdout
