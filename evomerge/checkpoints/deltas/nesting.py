"""A speech LLM's two spellings. Its files mostly keep the one, while an adapter has the names that it was trained on.

Files have `language_model.model.layers`, `language_model.lm_head` and `audio_tower`. In memory, Transformers 5 has
`model.language_model.layers`, `lm_head` and `model.audio_tower`.
"""

from collections.abc import Collection, Mapping
from functools import cached_property

from evomerge.checkpoints.checkpoint import Checkpoint, TensorInfo
from evomerge.checkpoints.deltas.adapter_keys import KEY_PREFIX
from evomerge.checkpoints.views import View

_PREFIXES = [
    ("language_model.model.", "model.language_model."),
    ("language_model.lm_head.", "lm_head."),
    ("", "model."),
]
"""In files, and in memory. The first that fits counts."""


class AsInAdapter(View):
    """The names and shapes of a base, spelt as an adapter with these keys has them."""

    def __init__(self, base: Checkpoint, keys: Collection[str]) -> None:
        super().__init__(base)
        roots = {key.removeprefix(KEY_PREFIX).partition(".")[0] for key in keys}
        prefixes = []
        if not roots & {name.partition(".")[0] for name in base.names}:
            both_ways = _PREFIXES, [(new, old) for old, new in _PREFIXES]
            prefixes = next((way for way in both_ways if any(name.startswith(way[0][0]) for name in base.names)), [])
        self.spellings = {name: _respelt(name, prefixes) for name in base.names}
        """By the base's own names."""

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        return {self.spellings[name]: info for name, info in self._origin.tensors.items()}

    @cached_property
    def ties(self) -> Mapping[str, str]:
        return {self.spellings[second]: self.spellings[first] for second, first in self._origin.ties.items()}


def _respelt(name: str, prefixes: list[tuple[str, str]]) -> str:
    return next((new + name.removeprefix(old) for old, new in prefixes if name.startswith(old)), name)
