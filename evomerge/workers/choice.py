"""Which pool a command runs on."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Self

from evomerge.errors import InputError, suggest
from evomerge.workers.cluster.ray_pool import RayPool
from evomerge.workers.cluster.ray_start import cluster_address
from evomerge.workers.local_pool import LocalPool
from evomerge.workers.pool import Pool
from evomerge.workers.worker import WorkerConfig

_KINDS = ("ray", "local")


@dataclass(frozen=True)
class PoolChoice:
    """The local pool, a Ray of the command's own, or the Ray cluster at an address."""

    is_local: bool
    address: str | None = None

    @classmethod
    def of(cls, kind: str | None, ray_address: str | None = None) -> Self:
        """From a command's options, and else from EVOMERGE_POOL and RAY_ADDRESS."""
        kind = (kind or ("ray" if ray_address else os.environ.get("EVOMERGE_POOL")) or "ray").strip().lower()
        if kind not in _KINDS:
            raise InputError(f"unknown pool '{kind}'. {suggest(kind, _KINDS)}")
        if kind == "local" and ray_address:
            raise InputError("the local pool uses no Ray. Remove --ray-address, or --pool.")
        if kind == "local":
            return cls(is_local=True)
        if not find_spec("ray"):
            raise InputError("Ray is not installed. Install it, or use --pool local.")
        return cls(is_local=False, address=cluster_address(ray_address))

    def open(self, config: WorkerConfig, workers: int | None, timeout: float | None) -> Pool:
        return LocalPool(config) if self.is_local else RayPool(config, workers, self.address, timeout)
