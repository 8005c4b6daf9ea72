"""What a base with an adapter and a base with a task vector have in common."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from evomerge.checkpoints.checkpoint import TensorInfo
from evomerge.checkpoints.formats.weight_files import WeightFile
from evomerge.checkpoints.views import View


class DeltaCheckpoint(View):
    """A base with the changes that one file holds. Tied tensors that change differently become two."""

    @property
    @abstractmethod
    def _file(self) -> WeightFile:
        """The file that holds the changes."""

    @property
    @abstractmethod
    def _changes(self) -> Mapping[str, object]:
        """By tensor. Equal entries are the same change."""

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        untied = self._origin.ties.keys() - self.ties.keys()
        return {name: self._info(name) for name in sorted(self._origin.tensors.keys() | untied)}

    @cached_property
    def ties(self) -> Mapping[str, str]:
        change = self._changes.get
        return {second: first for second, first in self._origin.ties.items() if change(second) == change(first)}

    @property
    def files(self) -> tuple[Path, ...]:
        return (*self._origin.files, self._file.path)

    def _info(self, name: str) -> TensorInfo:
        return self._origin.info(name)
