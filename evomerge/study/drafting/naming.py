"""Entries of the form `[NAME=]VALUE`, and names for those that have none."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from evomerge.errors import InputError
from evomerge.files import find_path

Entries = Mapping[str, str | Path] | Sequence[str | Path] | str | Path

DEV_WORDS = {"dev", "devel", "val", "valid", "validation"}
TEST_WORDS = {"test", "eval"}
TRAIN_WORDS = ("train", "training", "Train", "TRAIN")

_USUAL_WORDS = {
    *("acc", "adapter", "audio", "ave", "avg", "best", "checkpoint", "checkpoints", "ckpt", "cuts", "data", "epoch"),
    *("exp", "final", "last", "lora", "loss", "manifest", "manifests", "metadata", "model", "of", "output"),
    *("pretrained", "pytorch", "step", "validated", "weights"),
}
"""Toolkits give these to everyone's files, so they tell nothing apart."""


def parse_entries(entries: Entries, flag: str) -> list[tuple[str | None, str]]:
    """An equals sign in an existing path, as in `lr=1e-4/best`, gives no name."""
    if isinstance(entries, Mapping):
        pairs: list[tuple[str | None, str]] = [(str(name), str(value)) for name, value in entries.items()]
    else:
        pairs = [_parse_entry(str(entry)) for entry in ([entries] if isinstance(entries, str | Path) else entries)]
    for name, value in pairs:
        if name == "" or not value:
            raise InputError(f"{flag} '{'' if name is None else f'{name}='}{value}': a part is empty. Fill it in.")
        if name and [other for other, _ in pairs].count(name) > 1:
            raise InputError(f"{flag}: two have the name '{name}'. Give each its own.")
    return pairs


def _parse_entry(entry: str) -> tuple[str | None, str]:
    name, sign, value = entry.partition("=")
    is_path = any(find_path(start, [Path.cwd()]) for start in (entry, entry.partition(",")[0]))
    return (name, value) if sign and not is_path and "/" not in name else (None, entry)


def name_all(entries: Sequence[tuple[str | None, Path]], flag: str) -> list[str]:
    """Each that lacks a name gets the last telling part of its path, or of its folders if others have that too."""
    choices = [[name] if name else _names_of(path) for name, path in entries]
    names = []
    for own, (given, path) in zip(choices, entries, strict=True):
        others = {name for other in choices if other is not own for name in other}
        taken = {other[0] for other in choices if other is not own and other}
        name = given or next((name for name in own if name not in (others if own[0] in taken else taken)), None)
        if not name or name in names:
            raise InputError(f"{flag} {path}: its path gives it no name of its own. Write it as NAME={path}.")
        names.append(name)
    return names


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _names_of(path: Path) -> list[str]:
    parts = list(reversed(path.parts[bool(path.anchor) :]))
    if os.path.isfile(path):
        parts[0] = Path(parts[0].removesuffix(".gz")).stem
    splits = "|".join(DEV_WORDS | TEST_WORDS)
    bare = (re.sub(rf"^({splits})[-_.]|[-_.]({splits})$", "", part, flags=re.IGNORECASE) for part in parts)
    names = [part for part in bare if not all(map(_is_usual, words_of(part)))]
    is_checkpoint = bool(parts) and parts[0] not in names and re.search(r"[a-z]\W*\d|\d[a-z]", parts[0].lower())
    if not is_checkpoint:
        return names
    own = "-".join(words_of(parts[0]))  # Only its number tells it from the others of its run.
    return names + ([f"{name}-{own}" for name in names] or [own])


def _is_usual(word: str) -> bool:
    return word.strip("0123456789") in {"", *_USUAL_WORDS, *DEV_WORDS, *TEST_WORDS}
