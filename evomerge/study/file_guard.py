"""Noticing that a model's files are written to during a search. They are hashed once, and read for each candidate."""

from collections.abc import Iterable
from pathlib import Path

from evomerge.errors import Halted


class FileGuard:
    """Watches files that a search has hashed, and stops it if one is written to."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._stamps = {file: _stamp(file) for file in files}

    @property
    def broken(self) -> Path | None:
        return next((file for file, stamp in self._stamps.items() if _stamp(file) != stamp), None)

    def check(self) -> None:
        """Before anything that was made from them is stored."""
        if file := self.broken:
            raise Halted(
                f"{file} has been written to or removed since the search began, so it stops. Nothing made from it "
                "since is kept. Restore the file; the same command then goes on."
            )


def _stamp(file: Path) -> tuple[int, int, int] | None:
    try:
        stat = file.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns
