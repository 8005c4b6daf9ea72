"""How many workers a machine can hold."""

import math

_MOST_WORKERS = 16
_MOST_PER_GPU = 4
_WORKER_OVERHEAD = 3 * 2**29
"""Bytes for an actor's libraries, caches and activations, beside twice its float32 model."""

_GPU_OVERHEAD = 2**33
"""The same on a GPU, where batches are larger."""


def fit_workers(cores: int, memory: float, model_bytes: int, wanted: int | None) -> tuple[int, int]:
    """Workers, and threads for each. One-threaded workers use cores best, so threads only make up the rest."""
    most = max(1, min(cores, _MOST_WORKERS, int(memory // (2 * model_bytes + _WORKER_OVERHEAD))))
    workers = wanted or cores // math.ceil(cores / most)
    return workers, max(1, cores // workers)


def fit_gpu_workers(
    cores: int, gpus: int, gpu_memory: float, model_bytes: int, wanted: int | None
) -> tuple[int, float]:
    """Workers, and each one's share of a GPU. One alone would leave the GPU idle while its Python runs."""
    fitting = min(_MOST_PER_GPU, cores // gpus, int(gpu_memory // (2 * model_bytes + _GPU_OVERHEAD)))
    workers = wanted or gpus * max(1, fitting)
    return workers, math.floor(100 / math.ceil(workers / gpus)) / 100
