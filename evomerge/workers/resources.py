"""How many workers a machine can hold."""

import math
from dataclasses import dataclass

_MOST_WORKERS = 16
_MOST_PER_GPU = 4
MEMO_BYTES = 2**29
"""For products that depend on the parents alone. A worker can do without."""

_WORKER_OVERHEAD = 2**30
"""Bytes for an actor's libraries, kept encodings and activations, beside twice its float32 model."""

_GPU_OVERHEAD = 2**33
"""The same on a GPU, where batches are larger."""


@dataclass(frozen=True)
class Allocation:
    """What a worker gets of its machine."""

    threads: int
    lanes: int
    """The threads of all the machine's workers."""

    memo_bytes: int


@dataclass(frozen=True)
class Machine:
    """A machine, as a place for workers that each hold a model of `model_bytes`."""

    cores: int
    memory: float
    model_bytes: int
    gpus: int = 0
    """Zero if the search uses none."""

    gpu_memory: float = 0

    @property
    def least_memory(self) -> int:
        """For one worker."""
        return 2 * self.model_bytes + _WORKER_OVERHEAD

    @property
    def most(self) -> int:
        """Workers that its memory holds, with the smallest caches."""
        return int(self.memory // self.least_memory)

    @property
    def usual(self) -> int:
        """One-threaded workers use cores best. On a GPU, one alone would leave it idle while its Python runs."""
        comfortable = max(min(1, self.most), int(self.memory // (self.least_memory + MEMO_BYTES)))
        if self.gpus:
            fitting = int(self.gpu_memory // (2 * self.model_bytes + _GPU_OVERHEAD))
            each = max(1, min(_MOST_PER_GPU, self.cores // self.gpus, fitting))
            return self.spread(min(comfortable, self.gpus * each))
        most = min(self.cores, _MOST_WORKERS, comfortable)
        return most and self.cores // math.ceil(self.cores / most)

    def spread(self, workers: int) -> int:
        """The most of these workers that leave no GPU idle while another is shared.

        Ray fills one GPU with fractions before it takes the next, so nine workers on eight would use only five.
        """
        if workers <= self.gpus or not self.gpus:
            return workers
        sharers = math.ceil(workers / self.gpus)
        return workers if math.ceil(workers / sharers) == self.gpus else workers - workers % self.gpus

    def share(self, workers: int) -> Allocation:
        threads = max(1, self.cores // workers)
        memo = min(MEMO_BYTES, max(0, int(self.memory / workers) - self.least_memory))
        return Allocation(threads, workers * (1 if self.gpus else threads), memo)

    def claim(self, workers: int) -> dict[str, float]:
        """What each asks Ray for."""
        gpus = _fraction(math.ceil(workers / self.gpus)) if self.gpus else 0
        cores = self.cores // workers or _fraction(math.ceil(workers / self.cores))
        return {"num_cpus": cores, "num_gpus": gpus}


def _fraction(sharers: int) -> float:
    return math.floor(1000 / sharers) / 1000
