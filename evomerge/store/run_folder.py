"""The folder in which a search keeps everything."""

import json
import platform
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import ValidationError

from evomerge.errors import InputError
from evomerge.files import hash_file, make_folder, read_json, read_text, sweep, write_text
from evomerge.ledger import Ledger
from evomerge.store.comparison import Comparison
from evomerge.store.run_record import RunRecord, RunWriter
from evomerge.store.summary import Summary

_LIBRARIES = ("evomerge", "torch", "numpy", "transformers", "optuna", "cmaes", "jiwer")
_DECODING_LIBRARIES = ("torch", "transformers")
_INPUTS_FORMAT = 2
_EARLIER_TABLES = ("dev", "test", "differences", "pareto", "comparison", "domains")
_OWN_STATISTICS = re.compile(r"[0-9a-f]{16}\.safetensors")


class RunFolder:
    """The files of a search or a comparison."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.database = path / "study.db"
        self.best_recipe = path / "best.yaml"
        self.best_model = path / "best"
        self.summary = path / "summary.json"
        self.interim = path / "interim.json"
        """A summary of the leaderboard while a search runs. `summary` is always that of `best/`."""

        self.report, self.tables, self.comparison = path / "report.html", path / "tables", path / "comparison.json"
        self.recipes = path / "recipes"
        self.labels = path / "labels.json"
        self.given_data = path / "given-data"
        self._ledger_file = path / ".written.json"
        self.ledger = Ledger(path, self._ledger_file)
        """Of the results that users read and may edit. `best/` has its own."""

        self._earlier_statistics: set[Path] = set()
        self._record = path / "run.json"
        self._results = (self.database, self.best_recipe, self.best_model, self.summary, self.report, self.comparison)

    @property
    def holds_run(self) -> bool:
        return self._record.is_file() and self.database.is_file()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """No search may enter meanwhile."""
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"{self.path}: another search is running here. Wait for it, or use another --out."
            ) from None
        except OSError as error:
            raise InputError(f"{self.path}: cannot write here ({error.strerror}). Use another --out.") from None
        with lock:
            yield

    @contextmanager
    def claimed(self, inputs: Mapping[str, Any], models: Mapping[str, str]) -> Iterator[RunWriter]:
        """Start a run here, or resume the one that has the same inputs."""
        make_folder(self.path)
        with self.locked():
            record = self._resume(inputs) if self._record.exists() else self._begin(inputs)
            self._sweep()
            self.begin_ledger()
            self._earlier_statistics = set(self.path.glob("statistics/*"))
            writer = RunWriter(self._record, record)
            writer.locate_models(models)
            yield writer

    def begin_ledger(self) -> None:
        """If the folder has none. Nothing tells which of its results were edited, so a copy of them is kept."""
        if not self._ledger_file.exists():
            self.ledger.adopt([self.summary, self.report, self.comparison, *self._earlier_tables_and_recipes()])

    def record(self) -> RunRecord:
        if not self._record.is_file():
            raise InputError(f"{self.path} is not a run folder (no run.json). Name the --out folder of a search.")
        try:
            return RunRecord.model_validate(read_json(self._record))
        except ValidationError:
            raise InputError(f"{self._record} is damaged, or from a newer evomerge. Restore it, or upgrade.") from None

    def was_scored_without(self, key: str) -> bool:
        """Whether it holds a run that has scores, and no record of this input."""
        return self._record.is_file() and self._is_scored(record := self.record()) and key not in record.inputs

    def search_record(self) -> RunRecord:
        if "command" in (record := self.record()).inputs:
            raise InputError(f"{self.path} holds a comparison, not a search. Its results are in tables/ and recipes/.")
        return record

    def read_summary(self, interim: bool = False) -> Summary | None:
        for path in (self.interim, self.summary) if interim else (self.summary,):
            try:
                return Summary.load(path)
            except InputError:
                if path.exists():  # A running search may have taken it away just now.
                    raise
        return None

    def has_weights(self, hashes: Mapping[str, str]) -> bool:
        """Whether `best/` has these files."""
        files = {self.best_model / name: digest for name, digest in hashes.items()}
        return all(file.is_file() and hash_file(file) == digest for file, digest in files.items())

    def statistics_name(self, key: str) -> str:
        return f"statistics/{key[:16]}.safetensors"

    def drop_unpinned_statistics(self, record: RunRecord) -> None:
        """Those that this command has computed, and that no trial has used."""
        pinned = {one.get("statistics") for one in record.calibrations.values()}
        pinned |= {one.get("corrections") for one in record.refits.values()}
        for file in set(self.path.glob("statistics/*")) - self._earlier_statistics:
            if _OWN_STATISTICS.fullmatch(file.name) and f"statistics/{file.name}" not in pinned:
                file.unlink()

    def results_name(self, fingerprint: str, part: str) -> str:
        """A part is a split, or a split and a proxy as `SPLIT.PROXY`."""
        return f"{'screening' if '.' in part else 'utterances'}/{fingerprint[:16]}.{part}.jsonl"

    def read_results(self, fingerprint: str, part: str) -> list[dict[str, Any]]:
        path = self.path / self.results_name(fingerprint, part)
        try:
            return [json.loads(line) for line in read_text(path).split("\n") if line] if path.exists() else []
        except ValueError:
            raise InputError(f"{path} is damaged. Delete it, and its utterances are decoded again.") from None

    def write_results(self, fingerprint: str, part: str, rows: Iterable[Mapping[str, Any]]) -> None:
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        write_text(self.path / self.results_name(fingerprint, part), text)

    def _sweep(self) -> None:
        for path in (*self._results, self.interim, self.labels, self._record, self._ledger_file):
            sweep(self.path, path.name)
        for part in ("best", "recipes", "screening", "statistics", "tables", "utterances"):
            sweep(self.path / part, "*")

    def _earlier_tables_and_recipes(self) -> list[Path]:
        files = [self.tables / f"{name}.{suffix}" for name in _EARLIER_TABLES for suffix in ("csv", "md", "tex")]
        with suppress(InputError, ValidationError):
            entrants = Comparison.model_validate(read_json(self.comparison)).entrants
            files += [self.recipes / Path(entrant.recipe).name for entrant in entrants if entrant.recipe]
        return files

    def _begin(self, inputs: Mapping[str, Any]) -> RunRecord:
        names = ["utterances", "decoder.json", self.labels.name, *(["recipes"] if "command" in inputs else [])]
        for path in (*self._results, self.interim, self.tables, *(self.path / name for name in names)):
            if path.exists():
                raise InputError(f"{path} exists, and is not part of a run. Move it, or use another --out.")
        return self._new_record(inputs)

    def _new_record(self, inputs: Mapping[str, Any]) -> RunRecord:
        versions = {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}}
        return RunRecord(inputs=dict(inputs), inputs_format=_INPUTS_FORMAT, models={}, versions=versions)

    def _is_scored(self, record: RunRecord) -> bool:
        return any(self.path.glob("utterances/*.jsonl")) or self.best_model.exists() or bool(record.finalists)

    def _resume(self, inputs: Mapping[str, Any]) -> RunRecord:
        record = self.record()
        if record.inputs_format < _INPUTS_FORMAT:
            adopted = {key: value for key, value in inputs.items() if _is_derived(key)}
            record = record.model_copy(update={"inputs": adopted | record.inputs, "inputs_format": _INPUTS_FORMAT})
        changed = [key for key in {**inputs, **record.inputs} if inputs.get(key) != record.inputs.get(key)]
        upgraded = _other_libraries(record)
        if (changed or upgraded) and not self._is_scored(record):
            self.database.unlink(missing_ok=True)  # Nothing was scored, perhaps for a fault that is mended now.
            shutil.rmtree(self.path / "screening", ignore_errors=True)
            return self._new_record(inputs)
        if changed:
            if "command" in changed:
                other = "a comparison" if "command" in record.inputs else "a search"
                raise InputError(f"{self.path} holds {other}. Use another --out.")
            raise InputError(
                f"{self.path} holds a search with other settings or files: {', '.join(changed[:6])}. "
                "Restore them to resume it, or use another --out."
            )
        if upgraded:
            raise InputError(
                f"{self.path} was scored with {' and '.join(upgraded)}, and other releases may transcribe otherwise. "
                "Install those to resume it, or use another --out. `search.start_from` carries a winner over."
            )
        return record


def _is_derived(key: str) -> bool:
    """Whether it is a phrase such as "code of the space". A run that has no record of such an input adopts it.

    Other keys are places in the study, and one that a record lacks is a setting that the user has added.
    """
    return " " in key.partition(".")[0] and not key.startswith("calibration of ")


def _other_libraries(record: RunRecord) -> list[str]:
    """Those that decoded for the run, if another release of them is installed now. A patch release is the same."""
    if record.inputs.get("evaluator.command"):
        return []
    used = {name: record.versions[name] for name in _DECODING_LIBRARIES if name in record.versions}
    return [f"{name} {one}" for name, one in used.items() if one.split(".")[:2] != version(name).split(".")[:2]]
