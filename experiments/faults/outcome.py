"""What must be the same after any fault."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from evomerge.files import hash_file, read_json
from evomerge.searching.trials import TrialLog


@dataclass(frozen=True)
class Outcome:
    trials: list[tuple[Any, ...]]
    weights: str
    rates: list[float]

    @classmethod
    def of(cls, run: Path) -> Self:
        trials = [(t.point, t.candidate.fingerprint, t.outcome, t.failure) for t in TrialLog(run / "study.db").trials]
        summary = read_json(run / "summary.json")
        results = (summary["best"], *summary["baselines"].values())
        rates = [result[split]["mean"] for result in results for split in ("dev", "test") if result[split]]
        return cls(trials, hash_file(run / "best" / "model.safetensors"), rates)

    def beside(self, unbroken: Self) -> dict[str, bool]:
        return {f"same {key}": value == getattr(unbroken, key) for key, value in vars(self).items()}
