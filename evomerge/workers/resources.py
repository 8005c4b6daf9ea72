"""How many workers a machine can hold. `docs/reference/performance.md` compares these figures with searches."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

_MOST_WORKERS = 16
_MOST_PER_GPU = 4
MEMO_BYTES = 2**29
"""For costly results that depend on the parents alone. The default methods have next to none."""

_COPIES = 1.5
"""Of the model: one in float32, and one in 16 bits for screening."""

_BATCH_COPIES = 0.3
"""What the activations of a batch take, as a share of the model. A batch shrinks if it must."""

_LIBRARIES = 0.65e9
_CUDA_LIBRARIES, _CUDA_CONTEXT = 2e9, 2e9
"""On the host, and on the GPU. Kept encodings are included."""

_GPU_SHARE = 0.75
"""Of a GPU's free memory, what models and caches may take. The rest is for larger batches."""

_BYTES_PER_THREAD = 0.4e9
_MOST_USEFUL_THREADS = 4
"""A larger model has products that several threads share well, so it gets fewer workers at no loss."""


class Fitting(NamedTuple):
    """The bytes that calibration and the refit take beside the model."""

    each: float = 0
    """In every worker at once, for a model's Gram matrices."""

    alone: float = 0
    """In the one that solves directions or refits, while the others are stopped."""


@dataclass(frozen=True)
class Allocation:
    """What a worker gets of its machine."""

    threads: int
    lanes: int
    """The threads of all the machine's workers."""

    memo_bytes: int
    """On its GPU, if it has one."""


@dataclass(frozen=True)
class Machine:
    """A machine, as a place for workers that each hold a model of `model_bytes`. Its memory is what is free."""

    cores: int
    memory: float
    model_bytes: int
    gpus: int = 0
    """Zero if the search uses none."""

    gpu_memory: float = 0
    """Of each."""

    fitting: Fitting = field(default_factory=Fitting)

    def host_bytes(self, workers: int) -> float:
        """The least that so many need."""
        if self.gpus:
            return workers * (_CUDA_LIBRARIES + _BATCH_COPIES * self.model_bytes)
        return self._peak(workers, _LIBRARIES)

    def gpu_bytes(self, sharers: int) -> float:
        """The least that so many need of one GPU."""
        return self._peak(sharers, _CUDA_CONTEXT)

    @property
    def most(self) -> int:
        """Workers that its memory holds, with the smallest caches."""
        workers = 0
        while self._holds(workers + 1):
            workers += 1
        return workers

    @property
    def shortage(self) -> str | None:
        """Why it holds no worker, and what to change."""
        if self.most:
            return None
        is_gpu = self.host_bytes(1) <= self.memory
        needed, free = (self.gpu_bytes(1), self.gpu_memory) if is_gpu else (self.host_bytes(1), self.memory)
        remedies = ["Free some", *["set `search.refit: false`"] * bool(self.fitting.alone)]
        remedies.append("use a larger GPU or `device: cpu`" if is_gpu else "use a larger machine")
        return (
            f"a worker needs about {needed / 1e9:.1f} GB of {'GPU ' * is_gpu}memory, and {free / 1e9:.1f} GB is free. "
            f"{', '.join(remedies[:-1])}, or {remedies[-1]}"
        )

    @property
    def usual(self) -> int:
        """Small models use cores best one by one. On a GPU, one worker would leave it idle while its Python runs."""
        if self.gpus:
            roomy = sum(self.gpu_bytes(n) <= _GPU_SHARE * self.gpu_memory for n in range(1, _MOST_PER_GPU + 1))
            return self.spread(min(self.most, self.gpus * max(1, min(roomy, self.cores // self.gpus))))
        threads = min(_MOST_USEFUL_THREADS, math.ceil(self.model_bytes / _BYTES_PER_THREAD) or 1)
        most = min(max(1, self.cores // threads), _MOST_WORKERS, self.most)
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
        """On a GPU the memo also keeps the base, adapters and a refit's corrections, which are then sent only once."""
        threads = max(1, self.cores // workers)
        if self.gpus:
            sharers = math.ceil(workers / self.gpus)
            unfitted = Machine(self.cores, self.memory, self.model_bytes).gpu_bytes(sharers)  # A refit drops the memo.
            memo = min(2 * self.model_bytes + MEMO_BYTES, (_GPU_SHARE * self.gpu_memory - unfitted) / sharers)
        else:
            memo = min(MEMO_BYTES, (self.memory - self.host_bytes(workers)) / workers)
        return Allocation(threads, workers * (1 if self.gpus else threads), max(0, int(memo)))

    def claim(self, workers: int) -> dict[str, float]:
        """What each asks Ray for."""
        gpus = _fraction(math.ceil(workers / self.gpus)) if self.gpus else 0
        cores = self.cores // workers or _fraction(math.ceil(workers / self.cores))
        return {"num_cpus": cores, "num_gpus": gpus}

    def _peak(self, workers: int, overhead: float) -> float:
        idle = overhead + _COPIES * self.model_bytes
        return max(workers * (idle + _BATCH_COPIES * self.model_bytes + self.fitting.each), idle + self.fitting.alone)

    def _holds(self, workers: int) -> bool:
        fits_gpu = not self.gpus or self.gpu_bytes(math.ceil(workers / self.gpus)) <= self.gpu_memory
        return fits_gpu and self.host_bytes(workers) <= self.memory


def _fraction(sharers: int) -> float:
    return math.floor(1000 / sharers) / 1000
