"""Audio encoders under a CTC head: which have one, what it spells, and how another takes its place."""

import re
from collections.abc import Mapping
from functools import cached_property

from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint, TensorInfo
from evomerge.checkpoints.family import Companions, matches
from evomerge.checkpoints.views import View
from evomerge.checkpoints.vocabulary import read_vocabulary

_NO_LETTER = re.compile(r"<.+>|\[.+\]|[| ]")
"""The blank, the word delimiter and their like, which tokenizers spell in several ways."""


def is_speech_encoder(reference: Checkpoint) -> bool:
    """With or without a head."""
    return reference.family.is_ctc_encoder


def has_head(model: Checkpoint) -> bool:
    return is_speech_encoder(model) and any("CTC" in name for name in model.config.get("architectures") or ["CTC"])


def is_headless(model: Checkpoint) -> bool:
    """As a pre-trained model is, even if a vocabulary lies beside it."""
    return is_speech_encoder(model) and not has_head(model)


def head_adapters(model: Checkpoint) -> set[str]:
    """The keys of its config that add layers to its head."""
    return set(filter(model.config.get, model.family.head_adapter_keys))


def head_tensors(model: Checkpoint) -> list[str]:
    """The output layer, and the adapters that are trained with it for one vocabulary."""
    return [name for name in model.tensors if matches(model.family.ctc_head, name)]


def head_tokens(model: Checkpoint) -> dict[int, str]:
    """By row. Empty if it has no head or no tokenizer."""
    return read_vocabulary(model) if has_head(model) else {}


def alphabet(model: Checkpoint) -> set[str]:
    return {token for token in head_tokens(model).values() if not _NO_LETTER.fullmatch(token)}


def same_rows(model: Checkpoint, reference: Checkpoint) -> bool:
    """Whether their heads' rows mean the same. One with no tokenizer goes by its size, until a merge tests it."""
    ours, theirs = head_tokens(model), head_tokens(reference)
    sizes = {one.config.get("vocab_size") for one in (model, reference)} - {None}
    return len(sizes) <= 1 and (ours == theirs or not (ours and theirs))


class Reheaded(View):
    """A model's encoder under another CTC head. `owner` has that head's vocabulary, and the tensors' full names."""

    def __init__(self, encoder: Checkpoint, head: Checkpoint, owner: Checkpoint) -> None:
        super().__init__(encoder)
        self.folder = owner.folder
        self._head = head
        self._owner = owner
        keys = ("architectures", "vocab_size", "pad_token_id")
        self._config = {**encoder.config, **{key: owner.config[key] for key in keys if key in owner.config}}

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        return {name: model.info(own) for name, (model, own) in sorted(self._parts.items())}

    def companions(self) -> Companions:
        return self._owner.companions()

    def read(self, name: str) -> Tensor:
        model, own = self._parts[name]
        return model.read(own)

    def identity(self, name: str) -> str:
        model, own = self._parts[name]
        return model.identity(own)

    @cached_property
    def _parts(self) -> dict[str, tuple[Checkpoint, str]]:
        # The names of an encoder that was saved without any head lack the prefix that they have under one.
        ours, theirs = (_prefix(model) for model in (self._origin, self._owner))
        own = {theirs + name.removeprefix(ours): name for name in self._origin.tensors if name.startswith(ours)}
        head = self._owner.family.ctc_head
        parts = {name: (self._origin, old) for name, old in own.items() if not matches(head, name)}
        return parts | {name: (self._head, name) for name in self._head.tensors if matches(head, name)}


def _prefix(model: Checkpoint) -> str:
    return next((name.partition("encoder.layers.")[0] for name in model.tensors if "encoder.layers." in name), "")
