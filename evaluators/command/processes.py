"""Running another program, so that neither its processes nor its scratch files outlive ours.

Ray ends its actors with SIGKILL, after which no `finally` runs. So the clearing up is left to a shell that waits for
a pipe from this process to close.
"""

import os
import signal
import subprocess
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

_TAIL_BYTES, _TAIL_LINES = 4000, 20


class _Reaper:
    """A process group that runs one of our own lines of shell when it is released, or when this process ends."""

    def __init__(self, action: str, *arguments: str) -> None:
        # In a subshell, since Ray kills an actor's direct children along with it.
        script = f"exec 3<&0; (read -r line <&3; {action}) & wait"
        shell = subprocess.Popen(
            ["/bin/sh", "-c", script, "sh", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.environ.get("PATH", os.defpath)},  # Or it would be taken for Ray's, and ended too soon.
            process_group=0,
        )
        self.group = shell.pid
        self.release = weakref.finalize(self, shell.communicate, b"\n")


class Scratch:
    """A temporary folder, which lasts as long as this object."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="evomerge-command-"))
        self._reaper = _Reaper('rm -rf -- "$1"', str(self.path))


@dataclass(frozen=True)
class Ending:
    """How a program ended."""

    status: int | None
    """Negative for a signal. None if the time ran out."""

    last_lines: str
    """The end of its standard output, then that of its standard error."""


def run(arguments: Sequence[str], folder: Path, variables: Mapping[str, str], seconds: float) -> Ending:
    """With no shell and no input. Whatever it has started is ended with it."""
    # Files, since a pipe would stay open for as long as any process that inherited it.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        reaper = _Reaper("kill -s KILL 0")
        try:
            process = subprocess.Popen(
                arguments,
                cwd=folder,
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                process_group=reaper.group,
            )
            try:
                status: int | None = process.wait(seconds)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                process.kill()  # Some, such as `timeout`, leave the group for one of their own.
                _end_group(process.pid)
                process.wait()
        finally:
            reaper.release()
        return Ending(status, "\n".join(filter(None, map(_tail, (output, errors)))))


def _end_group(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
    return "\n".join(file.read().decode(errors="replace").strip().splitlines()[-_TAIL_LINES:])
