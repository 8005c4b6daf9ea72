"""The actor that keeps a search's files on a node other than the driver's. It does not import torch."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from evomerge.errors import RunError
from evomerge.files import cache_folder, hash_file, make_folder, sync
from evomerge.store.cache import Cache, remove_abandoned_trees

CHUNK_BYTES = 16 * 2**20

_DECISIVE = ("evomerge", "torch", "transformers")


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in _DECISIVE}


def mirrored(root: Path, path: Path | str) -> Path:
    """Where a node has what the driver has at this absolute path."""
    return root / os.path.normpath(path).lstrip("/")


class NodeFileCache:
    """It holds a tree like the driver's. The node's cache gets hard links to the files, for later searches."""

    def open(self, versions: Mapping[str, str], folders: Sequence[str]) -> Path:
        """Returns the root of the tree."""
        for name, own in library_versions().items():
            if own != versions[name]:
                raise RunError(f"it has {name} {own}, and the driver {versions[name]}. Install the same on both")
        make_folder(trees := cache_folder() / "searches")
        with FileLock(trees / "lock"):
            remove_abandoned_trees()
            self._root = Path(tempfile.mkdtemp(prefix="tree-", dir=trees))
            self._lock = FileLock(self._root / ".lock").acquire()
        self._cache = Cache()
        for folder in folders:
            make_folder(mirrored(self._root, folder))
        return self._root

    def has(self, path: str, digest: str) -> bool:
        """Whether it is in the tree, or could be put there from the cache."""
        target = mirrored(self._root, path)
        make_folder(target.parent)
        if not target.exists() and not self._cache.link(digest, target):
            return False
        if hash_file(target) == digest:
            return True
        target.unlink()
        return False

    def receive(self, offset: int, chunk: bytes) -> None:
        with (self._root / ".arriving").open("ab" if offset else "wb") as file:
            file.write(chunk)

    def store(self, path: str, digest: str) -> None:
        """What has been received."""
        if hash_file(arrived := self._root / ".arriving") != digest:
            raise RunError(f"{path} has changed since the search began. Restore it")
        arrived.chmod(0o700)  # It may be the study's decoder.
        sync(arrived)
        self._cache.adopt(digest, arrived.rename(mirrored(self._root, path)))

    def read(self, path: str, offset: int) -> bytes:
        with mirrored(self._root, path).open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)

    def close(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
