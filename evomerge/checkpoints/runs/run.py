"""A training run's checkpoints, in order of time and of merit."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from evomerge.errors import InputError, suggest

_LOWER = {"wer", "cer", "mer", "wil", "ter", "per", "der", "error", "errors", "loss", "ppl", "perplexity"}
_HIGHER = {"acc", "accuracy", "bleu", "chrf", "f1", "precision", "recall", "wip"}
_PREFERRED = ("wer", "cer", "acc", "loss")
_SPLITS = {"eval", "val", "valid", "validation", "dev"}


class Saved(NamedTuple):
    """One checkpoint, with what was measured on validation data when it was saved."""

    path: Path
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class TrainingRun:
    """The checkpoints that are still there, the earliest first."""

    label: str
    checkpoints: Sequence[Saved]
    monitored: str | None = None
    """The metric by which the trainer chose its best checkpoint."""

    lower_is_better: Mapping[str, bool] = field(default_factory=dict)
    """As the trainer had it, by metric."""

    def metric(self, asked: str | None = None) -> str | None:
        """The one that ranks them. A name may leave out `eval_` and the like."""
        logged = list(dict.fromkeys(name for one in self.checkpoints for name in _finite(one.metrics)))
        if asked:
            found = [name for name in logged if name == asked] or [n for n in logged if _words(n) == _words(asked)]
            if not found:
                raise InputError(f"{self.label} has logged no '{asked}' for its checkpoints. {suggest(asked, logged)}")
            return found[0]
        if self.monitored in logged:
            return self.monitored
        return next((name for word in _PREFERRED for name in logged if _words(name) == [word]), None)

    def ranked(self, metric: str) -> list[Path]:
        """Those for which it was logged, the best first. Of two that are level, the later leads."""
        sign = 1 if self.falls(metric) else -1
        scored = [one for one in reversed(self.checkpoints) if metric in _finite(one.metrics)]
        return [one.path for one in sorted(scored, key=lambda one: sign * one.metrics[metric])]

    def falls(self, metric: str) -> bool:
        """The name comes first, since a Trainer without `greater_is_better=False` takes the highest WER for best."""
        falls = direction_of(metric)
        if falls is None and metric not in self.lower_is_better:
            raise InputError(f"it is not known whether a lower '{metric}' is better. Use another --metric, or --data.")
        return self.lower_is_better[metric] if falls is None else falls


def direction_of(metric: str) -> bool | None:
    """Whether lower is better, if the name tells."""
    words = set(_words(metric))
    lower, higher = bool(words & _LOWER), bool(words & _HIGHER)
    return None if lower == higher else lower


def _words(metric: str) -> list[str]:
    return [word for word in re.findall(r"[a-z0-9]+", metric.lower()) if word not in _SPLITS]


def _finite(metrics: Mapping[str, float]) -> list[str]:
    return [name for name, value in metrics.items() if math.isfinite(value)]
