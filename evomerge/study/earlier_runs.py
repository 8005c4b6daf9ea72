"""An earlier run as a parent. It stands for its winner, which the statistics that it kept protect in place of audio."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from evomerge.calibration.condensed import Gram, pooled
from evomerge.calibration.fitted import ClipRecord, FittedFile, Origin
from evomerge.calibration.statistics import Statistics, write_pooled
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.errors import InputError
from evomerge.files import find_path, hash_values
from evomerge.store.run_folder import RunFolder
from evomerge.store.run_record import RunRecord
from evomerge.study.space import BASE, REFERENCE

EARLIER_LIMIT = 0.01
"""What an earlier run's domain may lose, unless a study says otherwise."""

_SCORING = ("language", "metric", "normalizer")


def parents_of(record: RunRecord) -> list[str]:
    """In the order of its study."""
    return [name for name in record.models if name not in (BASE, REFERENCE)]


class _Kept(NamedTuple):
    """The statistics of one of the run's models."""

    file: Statistics
    place: int
    emphasis: int
    is_parent: bool


class EarlierRun:
    """A search that has a winner. Neither its audio nor its parents need still exist."""

    def __init__(self, path: Path) -> None:
        self.folder = RunFolder(path)
        self.record = self.folder.search_record()
        summary = self.folder.read_summary()
        if not (summary and self.folder.best_model.is_dir()):
            raise InputError(f"{path} has no winner yet. Let its search end.")
        if summary.best.trial is None:
            before = summary.earlier_run and Path(self.record.models[summary.earlier_run]).parent
            remedy = f"Add to {before} instead." if before else "Merge the models in a new search."
            raise InputError(f"no merge has won in {path}, so there is nothing to add to. {remedy}")
        self._parents = parents_of(self.record)
        self.emphasis = sum(self.record.emphases.get(name, 1) for name in self._parents)
        """How many models its winner stands for."""

        own = (name for name, metric in summary.metrics.items() if metric != "terms")
        self.domains = self.record.earlier_domains | {
            name: {key: self.record.inputs.get(f"domains.{name}.{key}") for key in _SCORING}
            for name in own
            if name not in summary.out_of_domain
        }
        """Those that its winner was chosen on, in this run or one before, with the settings that scored them."""

    @classmethod
    def at(cls, written: str, folder: Path) -> "EarlierRun | None":
        """None if it is no run folder."""
        path = find_path(written, [folder])
        return cls(path) if path and RunFolder(path).holds_run else None

    @property
    def has_statistics(self) -> bool:
        return bool(self.record.calibrations)

    @property
    def digest(self) -> str:
        """Of what `write_statistics` goes by."""
        kept = [(name, one["sha256"]) for name, one in self.record.calibrations.items()]
        return hash_values(kept, self._parents, self.record.emphases)

    @cached_property
    def clips(self) -> list[ClipRecord]:
        """Those that its winner may have been fitted to."""
        corrections = (self.folder.path / one["corrections"] for one in self.record.refits.values())
        files = [*(one.file for one in self._kept.values()), *map(FittedFile, filter(Path.exists, corrections))]
        return list(dict.fromkeys(clip for file in files if file.origin for clip in file.origin.clips))

    def check(self, base: Checkpoint) -> None:
        if self.record.inputs["base_model"] != base.fingerprint:
            raise InputError(
                f"{self.folder.path} has another base than {base.label}. Use its own, {self.record.models[BASE]}."
            )
        if not self.folder.has_weights(self.record.exported_weights):
            raise InputError(
                f"{self.folder.best_model} has other weights than the run's winner. Restore them, or name that folder "
                "to merge it as any other model."
            )
        for name, (file, *_) in self._kept.items():
            if not file.path.is_file() or not file.fits_pin(self.record.calibrations[name]["sha256"]):
                raise InputError(
                    f"{file.path}, which has the statistics of {name}, is missing or has changed. Restore it, or name "
                    f"{self.folder.best_model} to merge that without them."
                )

    def write_statistics(self, winner: Checkpoint, path: Path) -> None:
        """Times its emphasis, they are the sum of its models' own. So they hold the winner as those held them."""
        write_pooled(self._pooled(), path, Origin(model=winner.fingerprint, clips=self.clips))

    def _pooled(self) -> Iterator[tuple[tuple[str, ...], Gram]]:
        kept = self._kept.values()
        for weights in dict.fromkeys(group for one in kept for group in one.file.groups):
            known = [one for one in kept if one.place in one.file.measured(weights[0])]
            parents = sum(one.emphasis for one in known if one.is_parent) or 1
            yield weights, pooled([(one.file.gram(weights[0], one.place), one.emphasis / parents) for one in known])

    @cached_property
    def _kept(self) -> Mapping[str, _Kept]:
        """By the names of the run's models. Directions have them in the study's order, with the base last."""
        files: dict[Path, Statistics] = {}
        kept = {}
        for name, pinned in self.record.calibrations.items():
            path = self.folder.path / pinned["statistics"]
            place = [*self._parents, BASE].index(name) if pinned.get("directions") else 0
            file = files.setdefault(path, Statistics(path))
            kept[name] = _Kept(file, place, self.record.emphases.get(name, 1), name != BASE)
        return kept


def earlier_notes(runs: Mapping[str, EarlierRun], scored: Collection[str]) -> Iterator[str]:
    for run in runs.values():
        way = "the statistics that it kept" if run.has_statistics else "its weights alone, since it has no statistics"
        unscored = ", ".join(name for name in run.domains if name not in scored)
        lack = f" These of its domains are not scored, for want of data: {unscored}." * bool(unscored)
        yield f"The winner of the earlier run {run.folder.path.name} is protected by {way}.{lack}"
