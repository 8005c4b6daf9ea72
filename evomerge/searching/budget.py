"""The limits of a search, counted over all the commands that have worked on the run."""

import json
import os
import time
from contextlib import suppress

from evomerge.files import hash_values
from evomerge.store.cache import Cache
from evomerge.store.run_folder import RunFolder, RunRecord
from evomerge.study.loaded import LoadedStudy
from evomerge.workers.cluster.ray_pool import WorkerPool

DEFAULT_TRIALS = 60
_CAUTION = 1.1
"""Work is begun only if it would still end in time when this much slower than it has been."""


class OutOfTime(Exception):
    pass


class Budget:
    def __init__(
        self,
        problem: LoadedStudy,
        folder: RunFolder,
        record: RunRecord,
        cache: Cache,
        workers: WorkerPool,
        started: float,
    ) -> None:
        """`started` is when this command began, by `time.monotonic`."""
        options = problem.options
        self.trials = options.trials or (None if options.minutes else DEFAULT_TRIALS)
        self.seconds = options.minutes and options.minutes * 60
        self._folder, self._record, self._workers = folder, record, workers
        self._origin = started - record.seconds
        self.reserve = 0.0
        """The time that is kept for the refit, in utterances at full fidelity."""

        # A run whose first scores all come from the cache has nothing to time, so the pace is kept there too.
        self._cache = cache
        decoding = problem.settings.evaluator.model_dump(include={"beam_size", "decoding", "command"})
        self._key = hash_values("pace", problem.evaluator.fingerprint, decoding, problem.device, os.cpu_count())
        if record.seconds_per_utterance is None and (path := cache.find(self._key)):
            with suppress(OSError, TypeError, ValueError):
                record.seconds_per_utterance, record.lanes = json.loads(path.read_text())

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._origin

    @property
    def seconds_left(self) -> float | None:
        return max(0.0, self.seconds - self.elapsed) if self.seconds else None

    @property
    def lanes(self) -> int:
        """How many things the workers can do at once. Until they have started, as many as last time."""
        return self._workers.lanes or self._record.lanes

    def estimate(self, utterances: float) -> float | None:
        """Seconds to score so many at full fidelity, once the speed is known."""
        pace = self._pace
        return None if pace is None else pace * utterances

    @property
    def is_spent(self) -> bool:
        """But for the reserve."""
        return not self.affords(self.reserve) if self.reserve else self.seconds_left == 0

    @property
    def is_overdrawn(self) -> bool:
        """Even work that is worth finishing past the limit must stop."""
        return bool(self.seconds and self.elapsed > self.seconds * _CAUTION)

    def affords(self, utterances: float, cautious: bool = True) -> bool:
        """Whether these fit in the time left, after the work that is under way."""
        needed = self.estimate(utterances + self._workers.backlog) or 0.0
        return self.seconds_left is None or needed * (_CAUTION if cautious else 1) < self.seconds_left

    def limit_for(self, utterances: float) -> float:
        """In seconds, a limit that would afford these too."""
        return (self.elapsed + (self.estimate(utterances) or 0.0)) * _CAUTION

    def book(self) -> None:
        """Save the run's record, with the time spent so far."""
        if self._pace != self._record.seconds_per_utterance:
            self._cache.keep(self._key, json.dumps([self._pace, self.lanes]))
        self._record.seconds, self._record.seconds_per_utterance = self.elapsed, self._pace
        self._record.lanes = self.lanes
        self._folder.save_record(self._record)

    @property
    def _pace(self) -> float | None:
        return self._workers.seconds_per_utterance or self._record.seconds_per_utterance
