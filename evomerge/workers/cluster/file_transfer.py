"""Getting a search to a node that shares no file system with the driver.

Every `Path` in the workers' configuration is sent, and on the node points into a copy of the tree. So a checkpoint or
an evaluator needs no code of its own for this, as long as it keeps the files that it will read as `Path`s.
"""

import os
import pickle
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from evomerge.errors import InputError
from evomerge.files import hash_file, staged
from evomerge.workers.cluster.actor import pack
from evomerge.workers.cluster.node_file_cache import CHUNK_BYTES, NodeFileCache, library_versions
from evomerge.workers.tasks import KEPT_CLIPS, Task
from evomerge.workers.worker import WorkerConfig

_READ_BY_NAME = ("*.json", "adapter.*.safetensors")
"""What is looked for in a model's folder, beside its companions."""

_PARTING_SECONDS = 5
_ANSWER_SECONDS = 900
"""For a node's file cache, which may have to hash a large file."""


class SharedFiles:
    """What the driver shares with other nodes: the workers' configuration, the files that it names, and clips."""

    def __init__(self, ray: Any, config: WorkerConfig) -> None:
        self._ray = ray
        self._paths: dict[str, Path] = {}
        self._digests: dict[str, str] = {}
        self._clips: LRUCache[int, tuple[Any, Any]] = LRUCache(KEPT_CLIPS)
        for model in config.checkpoints.values():
            # A checkpoint finds these when first asked, by searching folders that the node will not have.
            _ = model.fingerprint, model.config, model.ties, model.stored_as
            with suppress(InputError):  # Only the reference model's need be complete.
                self.add(*(file for file in model.companions().values() if isinstance(file, Path)))
            if folder := model.folder:
                self.add(*(file for pattern in _READ_BY_NAME for file in folder.glob(pattern)))
        packed, paths = pack(ray, config)
        self.add(*paths)
        self.config = ray.put(packed)
        self.folders = [name for name, path in self._paths.items() if path.is_dir()]

    def add(self, *paths: Path) -> None:
        """They need not exist yet."""
        self._paths |= {os.path.abspath(path): path for path in paths}

    def files(self) -> dict[str, tuple[Path, str]]:
        """Those that exist by now, with their hashes, by their absolute paths."""
        for name, path in self._paths.items():
            if name not in self._digests and path.is_file():
                self._digests[name] = hash_file(path)
        return {name: (self._paths[name], digest) for name, digest in self._digests.items()}

    def arguments(self, task: Task) -> list[Any]:
        """For `RayWorker.perform`. Each clip is an object of its own, which Ray copies to a node once."""
        return [replace(task, clips=()), *map(self._stored, task.clips)]

    def _stored(self, clip: Any) -> Any:
        if id(clip) not in self._clips:  # It is kept too, so that no other gets its id.
            self._clips[id(clip)] = clip, self._ray.put(pickle.dumps(clip))
        return self._clips[id(clip)][1]


class FileTransfer:
    """Carries files to and from one node. Deliveries run in a thread, so that other nodes work meanwhile."""

    def __init__(self, ray: Any, placement: Any, shared: SharedFiles) -> None:
        self._ray = ray
        self._thread = ThreadPoolExecutor(1)
        self._cache = ray.remote(NodeFileCache).options(num_cpus=0, scheduling_strategy=placement).remote()
        self._opening = self._cache.open.remote(library_versions(), shared.folders)
        self._get = partial(ray.get, timeout=_ANSWER_SECONDS)
        self._sent: set[str] = set()
        self._delivery: Future[None] | None = None

    @property
    def root(self) -> Path:
        return self._get(self._opening)

    def delivers(self, files: dict[str, tuple[Path, str]]) -> bool:
        """Whether the node has them all. If not, they are on their way. Raises what a delivery failed with."""
        if self._delivery and not self._delivery.done():
            return False
        if self._delivery:
            self._delivery.result()
        if due := {name: file for name, file in files.items() if name not in self._sent}:
            self._sent |= due.keys()
            self._delivery = self._thread.submit(self._send, due)
        return not due

    def collect(self, path: Path) -> None:
        """A file that a worker on the node has written."""
        with staged(path) as new, new.open("wb") as file:
            while chunk := self._get(self._cache.read.remote(os.path.abspath(path), file.tell())):
                file.write(chunk)

    def close(self) -> None:
        self._ray.wait([self._cache.close.remote()], timeout=_PARTING_SECONDS)
        self._ray.kill(self._cache)
        self._thread.shutdown()

    def _send(self, files: dict[str, tuple[Path, str]]) -> None:
        get, cache = self._get, self._cache
        get(self._opening)
        for name, (path, digest) in files.items():
            if not get(cache.has.remote(name, digest)):
                with path.open("rb") as file:
                    for offset in count(0, CHUNK_BYTES):
                        get(cache.receive.remote(offset, chunk := file.read(CHUNK_BYTES)))
                        if len(chunk) < CHUNK_BYTES:
                            break
                get(cache.store.remote(name, digest))
