"""Audio that lies inside a Kaldi archive or a tar file. Nothing is unpickled, and nothing is unpacked by its name."""

import mmap
import os
import re
import shutil
import tarfile
import tempfile
import threading
import weakref
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from evomerge.speech.recordings import AudioFile, Recording, Unreadable, stem_of

_FLAC = re.compile(rb"fLaC[\0\x80]\0\0\x22")


class ArkEntry(Recording):
    """The audio at an offset in a Kaldi archive."""

    def __init__(self, name: str, archive: AudioFile, offset: int) -> None:
        self.name = name
        self._archive = archive
        self._offset = offset

    def __str__(self) -> str:
        return f"{self._archive}:{self._offset}"

    def size(self) -> int:
        if (size := self._archive.size()) <= self._offset:
            raise Unreadable(f"{self._archive} ends before byte {self._offset}. Restore it.")
        return size

    def tracks(self) -> Sequence[bytes]:
        start = self._offset
        self.size()
        with self._archive.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            head = content[start : start + 8]
            if head.startswith(b"AUDIO") and len(head) > 5:
                start += 6 + head[5]
                end = start + int.from_bytes(content[start - head[5] : start], "little")
            elif head.startswith(b"RIFF"):
                end = start + 8 + int.from_bytes(head[4:], "little")
            elif head.startswith(b"fLaC"):
                # It states no length in bytes. The decoder stops before the next entry's key.
                following = _FLAC.search(content, start + 1)
                end = following.start() if following else len(content)
            else:
                kind = "a pickle, which could run code" if head.startswith(b"PKL") else "not an audio file"
                raise Unreadable(f"{self} is {kind}. Dump the audio as wav, flac, wav.ark or flac.ark.")
            if end > len(content):
                raise Unreadable(f"{self} is cut short. Restore the archive.")
            return [content[start:end]]


class Tar:
    """A tar file. A compressed one cannot be entered in the middle, so its files are copied to a temporary one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._spans: dict[str, list[tuple[int, int]]] | None = None
        self._copy: IO[bytes] | None = None
        self._fault = ""
        self._lock = threading.Lock()

    def read(self, *names: str) -> bytes:
        """The first of these files that it has, in whichever of its folders."""
        with self._lock:
            if self._spans is None:
                self._spans = self._index()
        spans = next(filter(None, map(self._spans.get, names)), [])
        if len(spans) != 1:
            has = f"has {len(spans) or 'no'} files named {names[0]}"
            raise Unreadable(f"{self.path} {has}{self._fault}. Restore it, or remove the line.")
        [(start, size)] = spans
        if self._copy:
            return os.pread(self._copy.fileno(), size, start)
        with self.path.open("rb") as file:
            return os.pread(file.fileno(), size, start)

    def _index(self) -> dict[str, list[tuple[int, int]]]:
        spans: dict[str, list[tuple[int, int]]] = {}
        size = self.path.stat().st_size
        if self.path.suffix.lower() != ".tar":
            self._copy = tempfile.TemporaryFile(prefix="evomerge")  # noqa: SIM115
            weakref.finalize(self, self._copy.close)
        try:
            with tarfile.open(self.path, "r:*" if self._copy else "r:") as archive:
                for member in filter(tarfile.TarInfo.isfile, archive):
                    start = member.offset_data
                    if not self._copy and start + member.size > size:
                        raise EOFError("it is cut short")
                    if self._copy and (content := archive.extractfile(member)):
                        start = self._copy.tell()
                        shutil.copyfileobj(content, self._copy)
                        self._copy.flush()
                    spans.setdefault(member.name.rpartition("/")[2], []).append((start, member.size))
        except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
            self._fault = f" before reading it fails ({str(error).splitlines()[0].rstrip(':')})"
        return spans


class TarMember(Recording):
    """An audio file in a tar file, under the first of several names that is there."""

    def __init__(self, archive: Tar, *names: str) -> None:
        self.name = stem_of(names[0])
        self._archive = archive
        self._names = names

    def __str__(self) -> str:
        return f"{self._names[0]} in {self._archive.path}"

    def size(self) -> int:
        return self._archive.path.stat().st_size

    def tracks(self) -> Sequence[bytes]:
        return [self._archive.read(*self._names)]
