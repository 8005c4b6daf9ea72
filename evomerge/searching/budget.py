"""The limits of a search, counted over all the commands that have worked on the run."""

import json
import math
import os
import time
from contextlib import suppress
from typing import NamedTuple

from evomerge.files import hash_values
from evomerge.scoring.workspace import Workspace
from evomerge.searching.samplers.sampler import POPULATION
from evomerge.store.cache import Cache, Label

DEFAULT_TRIALS = 60
_CAUTION = 1.1
"""Work is begun only if it would still end in time when this much slower than it has been."""

_TRIAL_WORK = 0.5
"""What a trial is taken to cost until some have been timed, for each utterance of a race's first sample."""


class OutOfTime(Exception):
    """The work at hand does not fit in the time limit."""


class _Forecast(NamedTuple):
    """At the second at which it was `made`, the `work` still to come, and the `trials` that the run will end with."""

    made: float
    work: float
    trials: int


class Budget:
    """Says whether work still fits. Work is counted in utterances that are decoded at full fidelity."""

    def __init__(self, workspace: Workspace, started: float) -> None:
        """`started` is when this command began, by `time.monotonic`."""
        study, record = workspace.study, workspace.writer.record
        self._workspace = workspace
        self._origin = started - record.seconds
        self.trials = study.options.trials or (None if study.options.minutes else DEFAULT_TRIALS)
        self.seconds = study.options.minutes and study.options.minutes * 60
        self.reserve = 0.0
        """The work for which time is kept: that of the refit."""

        self._forecast = _Forecast(0.0, math.inf, 0)
        self._trial_seconds: float | None = None

        # A run whose first scores all come from the cache has nothing to time, so the pace is kept there too.
        decoding = study.settings.evaluator.model_dump(include={"beam_size", "decoding", "command"})
        self._key = hash_values("pace", study.evaluator.fingerprint, decoding, study.device, os.cpu_count())
        self._known_pace, self._known_lanes = record.seconds_per_utterance, record.lanes
        if self._known_pace is None and (path := Cache().find(self._key)):
            with suppress(OSError, TypeError, ValueError):
                self._known_pace, self._known_lanes = json.loads(path.read_text())

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._origin

    @property
    def seconds_left(self) -> float | None:
        return max(0.0, self.seconds - self.elapsed) if self.seconds else None

    @property
    def lanes(self) -> int:
        """How many things the workers can do at once. Until they have started, as many as last time."""
        return self._workspace.pool.lanes or self._known_lanes

    def estimate(self, utterances: float) -> float | None:
        """In seconds, once the pace is known."""
        return None if self._pace is None else self._pace * utterances

    def affords(self, utterances: float, cautious: bool = True) -> bool:
        """Whether these fit in the time left, after the work that is under way."""
        needed = self.estimate(utterances + self._workspace.scorer.backlog) or 0.0
        return self.seconds_left is None or needed * (_CAUTION if cautious else 1) < self.seconds_left

    def limit_for(self, utterances: float) -> float:
        """In seconds, a limit that would afford these too."""
        return (self.elapsed + (self.estimate(utterances) or 0.0)) * _CAUTION

    def check_spent(self) -> None:
        """Raise OutOfTime if no time is left beside the reserve."""
        if self.seconds_left == 0 or (self.reserve and not self.affords(self.reserve)):
            raise OutOfTime

    def check_overdrawn(self) -> None:
        """Raise OutOfTime if even work that is worth finishing past the limit must stop."""
        if self.seconds and self.elapsed > self.seconds * _CAUTION:
            raise OutOfTime

    def keep_time_for(self, work: float) -> None:
        """If it fits at all."""
        self.reserve = work if self.affords(work, cautious=False) else 0.0

    def expect(self, work: float, trials: int, trials_done: int) -> None:
        """What is likely to remain from now on, unless a limit ends it: so much work, and so many trials."""
        if self.trials:
            allowed = max(0, self.trials - trials_done)
            trials = allowed if self._workspace.study.options.trials else min(trials, allowed)
        self._forecast = _Forecast(self.elapsed, work, trials_done + trials)

    def time_trials(self, count: int, seconds: float) -> None:
        """The last generation tells best what the next will take. Starts and probes take longer, and tell nothing."""
        if count >= POPULATION:
            self._trial_seconds = seconds / count

    def seconds_to_end(self, trials_done: int) -> float | None:
        """As far as that can be told yet."""
        forecast = self._forecast
        if (pace := self.estimate(1)) is None or math.isinf(forecast.work):
            return self.seconds_left
        each = self._trial_seconds or pace * _TRIAL_WORK * self._workspace.study.options.sample
        work = max(0.0, forecast.made + pace * forecast.work - self.elapsed)
        left = work + max(0, forecast.trials - trials_done) * each
        if self.seconds_left is None:
            return left
        # Racing ends while there is still time for a finalist, and most often none comes.
        racing = self.seconds_left - pace * len(self._workspace.results.dev.keys)
        return min(left, max(work, racing), self.seconds_left)

    def book(self) -> None:
        """Record the time spent so far."""
        if self._pace != self._known_pace:
            Cache().keep(self._key, json.dumps([self._pace, self.lanes]), Label("timings"))
        self._known_pace, self._known_lanes = self._pace, self.lanes
        self._workspace.writer.book_time(self.elapsed, self._pace, self.lanes)

    @property
    def _pace(self) -> float | None:
        return self._workspace.scorer.seconds_per_utterance or self._known_pace
