"""Widening layers with zeros, in the places where that leaves a model's function as it is."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint, TensorInfo
from evomerge.checkpoints.layout import layout_of
from evomerge.checkpoints.views import Assembled, RowMap, View, borrow
from evomerge.errors import InputError
from evomerge.files import hash_values

HEAD_KEYS = ("num_attention_heads", "num_key_value_heads")

_ATTENTION = re.compile(r"\.(q|k|v|qkv|o)_proj\.(weight|bias)$")
_WIDEST = 2**17


@dataclass(frozen=True)
class _Heads:
    """The number and size of a model's attention heads."""

    groups: int
    """Each has one key head and one value head."""

    queries: int
    """In each group."""

    size: int

    @classmethod
    def of(cls, model: Checkpoint) -> "_Heads":
        config = model.config
        for key in (*HEAD_KEYS, "hidden_size", "head_dim"):
            is_left_out = key in ("num_key_value_heads", "head_dim") and config.get(key) is None
            if not (is_left_out or (isinstance(config[key], int) and 0 < config[key] <= _WIDEST)):
                raise InputError(
                    f"the config.json of {model.label} has {key} {config[key]!r:.40}, so its attention cannot be "
                    "padded. Restore the file, or remove `pad_widths`."
                )
        count = config["num_attention_heads"]
        groups = config.get("num_key_value_heads") or count
        return cls(groups, count // groups, config.get("head_dim") or config["hidden_size"] // count)


class Padded(View):
    """A model with zeros added to some of its tensors."""

    def __init__(self, origin: Checkpoint, config: Mapping[str, Any], row_maps: Mapping[str, RowMap]) -> None:
        super().__init__(origin, config)
        self.unpadded = origin
        self.row_maps = row_maps

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        held = self._origin.tensors.items()
        return {name: self.row_maps[name].resized(info) if name in self.row_maps else info for name, info in held}

    def read(self, name: str) -> Tensor:
        tensor = self._origin.read(name)
        return self.row_maps[name].apply(tensor) if name in self.row_maps else tensor

    def identity(self, name: str) -> str:
        own = self._origin.identity(name)
        return hash_values(own, self.row_maps[name].key) if name in self.row_maps else own


class Blendable(View):
    """A padded model among those that it is merged with.

    For a unit that it lacks it borrows their input weights, which its zeros would distort. The unit's output weights
    stay zero: the model's function is kept, and the unit counts as much as the models that have it.
    """

    def __init__(self, own: Assembled, donors: Sequence[Sequence[Assembled]]) -> None:
        super().__init__(own)
        self._own = own
        self._donors = donors

    def read(self, name: str) -> Tensor:
        tensor = self._own.read(name)
        if row_map := _borrowed(self._own, name):
            whole = RowMap(row_map.axis, tuple(range(len(row_map.picks))))
            donors = [[_donated(view, name, whole) for view in group] for group in self._donors]
            borrow(tensor.movedim(row_map.axis, 0), row_map.held, donors)
        return tensor

    def identity(self, name: str) -> str:
        if not _borrowed(self._own, name):
            return self._own.identity(name)
        return hash_values(self._own.identity(name), [[view.identity(name) for view in g] for g in self._donors])


def _borrowed(view: Assembled, name: str) -> RowMap | None:
    model, own = view.parts[name]
    is_output = own.endswith(tuple(f".{layer}.weight" for layer in (*model.family.feed_forward, "o_proj")))
    return model.row_maps.get(own) if isinstance(model, Padded) and not is_output else None


def _donated(view: Assembled, name: str, whole: RowMap) -> tuple[Checkpoint, str, RowMap]:
    model, own = view.parts[name]
    if isinstance(model, Padded) and own in model.row_maps:
        return model.unpadded, own, model.row_maps[own]
    return model, own, whole


def pad_to_widest(models: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Each with the feed-forward widths and the attention heads of the widest."""
    heads = _widest_heads(models)
    blocks = [_feed_forward_blocks(model) for model in models]
    widths: dict[object, int] = {}
    for kind, width, _ in (block for own in blocks for block in own):
        widths[kind] = max(width, widths.get(kind, 0))
    stated = {key: max(_stated(model, key) for model in models) for key in models[0].family.feed_forward_keys}

    padded: list[Checkpoint] = []
    for model, own in zip(models, blocks, strict=True):
        config = {**model.config, **{key: width for key, width in stated.items() if 0 < _stated(model, key) < width}}
        row_maps = {}
        for kind, width, axes in own:
            if width == widths[kind]:
                continue
            if config and widths[kind] not in map(config.get, stated):
                raise InputError(
                    f"the config.json of {model.label} has no known key for the width of {next(iter(axes))}, so it "
                    "cannot be rewritten. Name the files of weights, and write the config yourself."
                )
            for name, axis in axes.items():
                fused = model.info(name).shape[axis] // width
                row_maps[name] = RowMap(axis, _picks([(width, widths[kind])] * fused))
        if heads and heads != _Heads.of(model):
            row_maps |= _head_row_maps(model, _Heads.of(model), heads)
            config |= dict(zip(HEAD_KEYS, (heads.groups * heads.queries, heads.groups), strict=True))
            config["head_dim"] = heads.size
        padded.append(Padded(model, config, row_maps) if row_maps else model)
    return padded


def _stated(model: Checkpoint, key: str) -> int:
    if key == "n_inner" and model.config.get(key, 0) is None:
        return 4 * _stated(model, "n_embd")  # What None means to Transformers.
    return width if isinstance(width := model.config.get(key), int) else 0


def _feed_forward_blocks(model: Checkpoint) -> list[tuple[object, int, dict[str, int]]]:
    """For each: what it shares with those of other layers, its width, and the axis of each tensor that is so wide."""
    family = model.family
    places = layout_of(model.tensors, family).places
    second = re.compile(rf"(.*\.)({'|'.join(map(re.escape, family.feed_forward))})\.weight")
    units = 0 if family.is_transposed else 1
    ends = {"weight": 1 - units, "bias": 0}
    blocks: list[tuple[object, int, dict[str, int]]] = []
    for name, info in model.tensors.items():
        if (found := second.fullmatch(name)) and places[name].stack and len(info.shape) == 2:
            firsts = family.feed_forward[found[2]]
            axes = {f"{found[1]}{first}.{end}": axis for first in firsts for end, axis in ends.items()}
            if axes := {first: axis for first, axis in axes.items() if first in model.tensors}:
                blocks.append(((places[name].stack, places[name].part), info.shape[units], {name: units, **axes}))
    return blocks


def _widest_heads(models: Sequence[Checkpoint]) -> _Heads | None:
    """None if there is nothing to pad."""
    known = [model for model in models if {"num_attention_heads", "hidden_size"} <= model.config.keys()]
    heads = {_Heads.of(model): model for model in known}
    if len(heads) < 2:
        return None
    widest = max(heads, key=lambda own: (own.groups * own.queries, own.groups))
    for own, model in heads.items():
        if own.size != widest.size or own.groups > widest.groups or own.queries > widest.queries:
            ours, theirs = (f"{h.groups} x {h.queries} heads of size {h.size}" for h in (own, widest))
            raise InputError(
                f"no alignment exists between the attention of {model.label} ({ours}) and that of "
                f"{heads[widest].label} ({theirs}): padding can only add heads of the same size. Remove one of them."
            )
    if len(known) < len(models):
        bare = next(model for model in models if model not in known)
        raise InputError(f"{bare.label} has no config.json to say how many heads it has. Name a model folder.")
    return widest


def _head_row_maps(model: Checkpoint, old: _Heads, new: _Heads) -> dict[str, RowMap]:
    """A query head stays in its group. A new head's output columns are zero, so it has no effect."""
    queries = [(old.queries * old.size, new.queries * new.size)] * old.groups
    queries.append((0, (new.groups - old.groups) * new.queries * new.size))
    keys = [(old.groups * old.size, new.groups * new.size)]
    runs = {"q": queries, "k": keys, "v": keys, "qkv": [*queries, *keys, *keys], "o": queries}
    return {
        name: RowMap(int(found[1] == "o"), _picks(runs[found[1]]))
        for name in model.tensors
        if (found := _ATTENTION.search(name)) and found.groups() != ("o", "bias")
    }


def _picks(runs: Sequence[tuple[int, int]]) -> tuple[int, ...]:
    """For consecutive parts of a tensor, each with its old and its new length."""
    picks, start = [], 0
    for old, new in runs:
        picks += [*range(start, start + old), *[-1] * (new - old)]
        start += old
    return tuple(picks)
