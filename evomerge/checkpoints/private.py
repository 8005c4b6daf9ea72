"""Keeping local paths and users' names out of a model's files, which may be published."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from huggingface_hub import try_to_load_from_cache

from evomerge.checkpoints.formats.espnet_config import config_beside, format_config
from evomerge.checkpoints.formats.sentencepiece_models import without_training_data
from evomerge.checkpoints.sources import HUB_ID, split_adapter
from evomerge.checkpoints.views import as_companion
from evomerge.files import read_json

_ROOT = r"~\w*/|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\\w|\$\{?\w+\}?/|(?!https?:)[a-z][a-z0-9]*://"
_ROOTED_PATH = re.compile(rf"/[^/\n]+/[^/\n]|{_ROOT}")
_PATH_IN_TEXT = re.compile(rf"""(?<=[\s=,("'])(?:/[^/\s]+/[^/\s]|{_ROOT})[^\s,)"']*""")
_RELATIVE_FILE = re.compile(r"[^\s:<>]+[/\\][^\s:<>]+\.(?!en$)[a-z][a-z0-9]{1,10}")
"""`.en` ends the hub ids of the English Whispers."""

_KEY_OF_A_PATH = re.compile(r"(^|[._])((file)?path|dir|folder|file|manifest|dataset|tokenizer_name)s?$")
_KEY_OF_VOCABULARY = re.compile(
    r"(token|tokens|tokens_decoder|token_list|template|id2label|label2id|vocab)$|^tokenizer\."
)
_ESPNET_TRAINING_KEY = re.compile(r"^(config|init_param)$|^(wandb|dist)_|_(dir|file|scp)$|_path(_|$)")
_ESPNET_PART_PATH = re.compile(r"(^|_)(dir|file|scp|(?<!or_)path)$")
_ACCESS_TOKEN = re.compile(r"hf_[A-Za-z0-9]{20,}")


def public_name(reference: str) -> str:
    """For a located reference. A hub id stays, and of a path only the last name does."""
    if parts := split_adapter(reference):
        return "+".join(map(public_name, parts))
    return reference if HUB_ID.fullmatch(reference) else last_name(reference)


def last_name(path: str) -> str:
    """Of a path from any system, with `user` for the user's own name."""
    is_posix = path.startswith("/") and not path.startswith("//")
    return without_user((PurePosixPath if is_posix else PureWindowsPath)(path).name or "unnamed")


def without_user(name: str) -> str:
    for user in filter(None, (os.environ.get("USER"), os.path.basename(os.path.expanduser("~")))):
        name = re.sub(rf"(?<![^\W_]){re.escape(user)}(?![^\W_])", "user", name, flags=re.IGNORECASE)
    return name


def is_known_hub_id(text: str) -> bool:
    """A relative path can look just like a hub id, so only a model that was downloaded counts."""
    match = HUB_ID.fullmatch(text)
    return bool(match and try_to_load_from_cache(match["repository"], "config.json", revision=match["revision"]))


def remove_private(folder: Path) -> None:
    """From the files that were copied from a parent. One that has nothing private keeps its bytes."""
    for file in folder.glob("*config.json"):
        content = read_json(file)
        public = _shortened(content, drop=_is_private)
        if public != content:
            file.write_bytes(as_companion(public))
    if espnet := config_beside(folder):
        espnet.path.write_bytes(format_config(_public_espnet(espnet.content)))
    for file in folder.glob("*.model"):
        file.write_bytes(without_training_data(file.read_bytes()))


def blank_gguf_paths(file: Path) -> None:
    """Spaces take their place in the header, so that every offset stays as it is."""
    from gguf import GGUFReader, GGUFValueType  # The package is slow to import.

    reader = GGUFReader(file, "r+")
    for key, field in reader.fields.items():
        if field.types[-1:] != [GGUFValueType.STRING] or _KEY_OF_VOCABULARY.search(key):
            continue
        for part in (field.parts[index] for index in field.data):
            text = part.tobytes().decode(errors="replace")
            if _is_private(key, text) or _is_path(text):
                part[:] = ord(" ")
    reader.data.flush()


def _public_espnet(config: Mapping[str, Any]) -> Any:
    """The trainer's settings are emptied, not removed, since ESPnet reads a config as its arguments."""
    emptied: dict[str, object] = {
        key: [] if isinstance(value, list) else None
        for key, value in config.items()
        if isinstance(value, str | list) and _ESPNET_TRAINING_KEY.search(key)
    }
    return _shortened(_with_bare_paths({**config, **emptied}), drop=lambda *_: False)


def _with_bare_paths(content: Any, key: str = "") -> Any:
    """A part's settings may name a relative folder, which only its key tells from a hub id."""
    if isinstance(content, Mapping):
        return {name: _with_bare_paths(value, str(name)) for name, value in content.items()}
    return last_name(content) if isinstance(content, str) and _ESPNET_PART_PATH.search(key) else content


def _shortened(content: Any, drop: Callable[[str, object], bool]) -> Any:
    """With the last name of each path, and without the entries to `drop` or whose key is a path."""
    if isinstance(content, Mapping):
        kept = {key: value for key, value in content.items() if not (drop(key, value) or _is_rooted(key))}
        return {key: one if _KEY_OF_VOCABULARY.search(str(key)) else _shortened(one, drop) for key, one in kept.items()}
    if isinstance(content, list):
        return [_shortened(one, drop) for one in content]
    if not isinstance(content, str):
        return content
    return last_name(content) if _is_path(content) else _PATH_IN_TEXT.sub(lambda path: last_name(path[0]), content)


def _is_rooted(key: object) -> bool:
    return isinstance(key, str) and bool(_ROOTED_PATH.match(key))


def _is_path(text: str) -> bool:
    return bool(_ROOTED_PATH.match(text) or (_RELATIVE_FILE.fullmatch(text) and not is_known_hub_id(text)))


def _is_private(key: str, value: object) -> bool:
    """Transformers saves the arguments that it loaded a model with, and sets them anew at the next loading."""
    if isinstance(value, list):
        return any(_is_private(key, one) for one in value)
    if not (value and isinstance(value, str)):
        return False
    return bool(_ACCESS_TOKEN.fullmatch(value) or (_KEY_OF_A_PATH.search(key) and not is_known_hub_id(value)))
