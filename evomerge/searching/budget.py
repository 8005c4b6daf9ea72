"""The limits of a search, counted over all the commands that have worked on the run."""

import time

from evomerge.searching.pool import WorkerPool
from evomerge.searching.study import SearchOptions
from evomerge.store.run_folder import RunFolder, RunRecord

_DEFAULT_TRIALS = 60
_CAUTION = 1.1
"""Work is begun only if it would still end in time when this much slower than it has been."""


class Budget:
    def __init__(
        self, options: SearchOptions, folder: RunFolder, record: RunRecord, workers: WorkerPool, started: float
    ) -> None:
        """`started` is when this command began, by `time.monotonic`."""
        self.trials = options.trials or (None if options.minutes else _DEFAULT_TRIALS)
        self.seconds = options.minutes and options.minutes * 60
        self._folder, self._record, self._workers = folder, record, workers
        self._origin = started - record.seconds

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._origin

    @property
    def seconds_left(self) -> float | None:
        return max(0.0, self.seconds - self.elapsed) if self.seconds else None

    def estimate(self, utterances: float) -> float | None:
        """Seconds to score so many at full fidelity, once the speed is known."""
        pace = self._pace
        return None if pace is None else pace * utterances

    def affords(self, utterances: int) -> bool:
        """Whether these fit in the time left, after the work that is under way."""
        needed = self.estimate(utterances + self._workers.backlog) or 0.0
        return self.seconds_left is None or needed * _CAUTION < self.seconds_left

    def book(self) -> None:
        """Save the run's record, with the time spent so far."""
        self._record.seconds, self._record.seconds_per_utterance = self.elapsed, self._pace
        self._folder.save_record(self._record)

    @property
    def _pace(self) -> float | None:
        return self._workers.seconds_per_utterance or self._record.seconds_per_utterance
