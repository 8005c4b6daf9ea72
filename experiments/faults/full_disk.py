"""A search whose disk is filled, for real, just before it first writes each kind of file.

python -m experiments.faults.full_disk STUDY RESULT.json [--only SITE ...]

The run folder and the cache lie on a small file system, which it mounts in a namespace of its own. Each kind is met
once before there is a `best/`, and once after. Every time the disk is cleared, and the search is started again.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import evomerge
from evomerge.files import hash_file, read_json
from evomerge.searching.trials import TrialLog
from evomerge.workers.choice import PoolChoice
from evomerge.workers.cluster.ray_start import running_ray
from evomerge.workers.pool import Pool
from evomerge.workers.tasks import Transcribe
from experiments.cluster.loopback import OWN_MOUNTS
from experiments.faults.outcome import Outcome
from experiments.speed.records import write_result

_MEGABYTES = 512


class Disk:
    def __init__(self, folder: Path, only: Collection[str]) -> None:
        self._folder, self._only, self._ballast = folder, only, folder / "ballast"
        self.met: list[tuple[str, bool]] = []
        self.earlier: dict[str, str] = {}
        """`best/`, as it was when the disk was filled."""

    def best(self) -> dict[str, str]:
        return {file.name: hash_file(file) for file in (self._folder / "run" / "best").glob("*")}

    def before(self, site: str) -> None:
        key = site, (self._folder / "run" / "best").exists()
        if key in self.met or self._ballast.exists() or (self._only and site not in self._only):
            return
        self.met.append(key)
        self.earlier = self.best()
        with suppress(OSError), self._ballast.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(2**20))

    def before_staging(self, prefix: str = "", dir: Path | str | None = None, **_: object) -> None:
        """The site is the file's path, without its hashes and random parts."""
        if dir and (target := Path(dir, prefix.strip("."))).is_relative_to(self._folder):
            self.before(re.sub(r"[0-9a-f]{16,}|(?<=\.)\w{8}(?=/)", "*", str(target.relative_to(self._folder))))

    def clear(self) -> None:
        self._ballast.unlink(missing_ok=True)


def _after(hook: Callable[..., object], call: Callable[..., Any]) -> Callable[..., Any]:
    def hooked(*arguments: Any, **named: Any) -> Any:
        hook(*arguments, **named)
        return call(*arguments, **named)

    return hooked


def starved_run(study: Path, folder: Path, only: Collection[str]) -> list[dict[str, Any]]:
    disk, run, reports, shown = Disk(folder, only), folder / "run", [], [0]

    def watch(progress: evomerge.Progress) -> None:
        """One Ctrl-C early on leaves a `best/` that later faults must spare."""
        if progress.trials and progress.best is not None and not (progress.winner_fixed or (run / "best").exists()):
            signal.raise_signal(signal.SIGTERM)
        shown.append(progress.trials)

    def before_task(_: Pool, task: object, **__: object) -> None:
        if not isinstance(task, Transcribe):
            disk.before(f"a worker's {type(task).__name__}")

    with (
        patch.object(tempfile, "mkdtemp", _after(lambda *_, **named: disk.before_staging(**named), tempfile.mkdtemp)),
        patch.object(TrialLog, "append", _after(lambda *_: disk.before("a trial"), TrialLog.append)),
        patch.object(Pool, "submit", _after(before_task, Pool.submit)),
    ):
        while True:
            try:
                evomerge.search(study, run, on_progress=watch)
                return reports
            except evomerge.SearchInterrupted:
                continue
            except evomerge.RunError as error:
                if len(disk.met) == len(reports):
                    raise
                said = str(error).startswith("a disk is full")
            best, stored = disk.best(), len(TrialLog(run / "study.db").trials) if (run / "study.db").exists() else 0
            # The disk may fill just after a new winner has taken its place.
            whole = best == disk.earlier or (best.keys() >= disk.earlier.keys() and _is_as_recorded(run / "best"))
            site, had_best = disk.met[-1]
            reports.append(
                {"site": site, "had best": had_best, "said": said, "best whole": whole, "lost": max(shown) > stored}
            )
            disk.clear()


def _is_as_recorded(model: Path) -> bool:
    return read_json(model / "evomerge.json")["written"]["model.safetensors"] == hash_file(model / "model.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("result", type=Path)
    parser.add_argument("--only", nargs="+", default=[])
    parser.add_argument("--unbroken", type=Path, help="a finished run of the study, to save making one")
    parser.add_argument("--disk", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        if not args.disk:
            mount = ["sh", "-c", f'mount -t tmpfs -o size={_MEGABYTES}m none "$0" && exec "$@"', scratch]
            again = [sys.executable, "-m", "experiments.faults.full_disk", *sys.argv[1:], "--disk", scratch]
            sys.exit(subprocess.run([*OWN_MOUNTS, *mount, *again]).returncode)
        if not PoolChoice.of(None).is_local:
            stack.enter_context(running_ray(None))  # One serves all the searches.
        os.environ["EVOMERGE_HOME"] = str(scratch)
        if not (unbroken := args.unbroken):
            evomerge.search(args.study, unbroken := scratch / "unbroken")
        os.environ["EVOMERGE_HOME"] = str(args.disk)
        reports = starved_run(args.study, args.disk, args.only)
        write_result(args.result, {**Outcome.of(args.disk / "run").beside(Outcome.of(unbroken)), "faults": reports})


if __name__ == "__main__":
    main()
