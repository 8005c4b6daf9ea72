"""What runs inside each Ray actor, and how the workers' configuration gets there."""

import io
import os
import pickle
import signal
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from evomerge.config.plugins import load_file, loaded_files
from evomerge.workers.cluster.node_file_cache import mirrored
from evomerge.workers.resources import Allocation
from evomerge.workers.tasks import Done, Task
from evomerge.workers.worker import Worker, WorkerConfig


def pack(ray: Any, config: WorkerConfig) -> tuple[bytes, list[Path]]:
    """Pickle this process's plug-in files, then the configuration, which may need them. Returns the paths in both."""
    paths = []

    class Packer(ray.cloudpickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            if not isinstance(value, Path):
                return None
            paths.append(value)
            return os.path.abspath(value)

    packed = io.BytesIO()
    for part in (loaded_files(), config):
        Packer(packed).dump(part)
    return packed.getvalue(), paths


class RayWorker:
    """A worker whose node has the driver's files under `root`. On the driver's own node that is `/`."""

    def __init__(self, packed: bytes, root: Path, allocation: Allocation) -> None:
        class Unpacker(pickle.Unpickler):
            def persistent_load(self, path: str) -> Path:
                return mirrored(root, path)

        torch.set_num_threads(allocation.threads)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})  # A study's own programs would inherit the block.
        stream = io.BytesIO(packed)
        for file in Unpacker(stream).load():
            load_file(file)
        self._worker = Worker(Unpacker(stream).load(), allocation)
        self._root = root

    def perform(self, task: Task, *clips: bytes) -> Done:
        """`clips` are the task's own, if they travel apart from it."""
        reads, writes = (path and mirrored(self._root, path) for path in (task.reads, task.writes))
        task = replace(task, reads=reads, writes=writes, clips=task.clips or list(map(pickle.loads, clips)))
        return task.timed(self._worker)
