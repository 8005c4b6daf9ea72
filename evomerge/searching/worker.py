"""What runs inside each Ray actor."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.evaluation.evaluator import Evaluator, Transcript
from evomerge.merging.engine import MergeEngine
from evomerge.merging.recipe import Recipe


@dataclass(frozen=True)
class Decoded:
    transcripts: list[Transcript]
    seconds: float


class Worker:
    """Holds one model in memory, and builds each candidate straight into it."""

    def __init__(self, checkpoints: Mapping[str, Checkpoint], evaluator: Evaluator, threads: int) -> None:
        torch.set_num_threads(threads)
        self._engine = MergeEngine(checkpoints.__getitem__)
        self._evaluator = evaluator
        self._recipe: Recipe | None = None

    def transcribe(self, recipe: Recipe, prepared: Sequence[Any], drafts: Sequence[Sequence[int]]) -> Decoded:
        started = time.perf_counter()
        if recipe != self._recipe:
            self._recipe = None  # A load that fails leaves parts of two candidates behind.
            self._evaluator.load(self._engine.build(recipe))
            self._recipe = recipe
        return Decoded(self._evaluator.transcribe(prepared, drafts), time.perf_counter() - started)
