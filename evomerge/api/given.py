"""Python objects in the place of files: a study as a mapping, data in memory, and a loaded model."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from evomerge.checkpoints.deltas.adapter_files import is_adapter
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.side_files import VOCABULARY_FILES
from evomerge.checkpoints.sources import open_source
from evomerge.errors import InputError
from evomerge.evaluation.term_files import read_terms
from evomerge.speech.in_memory import KINDS, is_a, is_in_memory, save_rows

_SETS = ("dev", "test", "train", "data", "calibration", "audio", "path")


def wrong_type(what: str, value: object, kinds: str) -> InputError:
    hint = " Take one of its splits." if is_a(value, "datasets", "DatasetDict") else ""
    return InputError(f"{what} must be {kinds}, not {type(value).__name__}.{hint}")


def study_content(given: Any, data_folder: Path, keys: tuple[str, ...] = ()) -> Any:
    """As a file would have it. Data in memory is saved in the folder."""
    place = ".".join(keys)
    is_set = bool(keys) and keys[-1].lower() in _SETS and len(keys) > 2
    if is_set and is_in_memory(given) and not _lists_sources(given, keys[-1]):
        return str(save_rows(given, data_folder.absolute(), place))
    if isinstance(given, Mapping) and not is_a(given, "datasets", "DatasetDict"):
        return {key: study_content(value, data_folder, (*keys, str(key))) for key, value in given.items()}
    if isinstance(given, list | tuple):
        return [study_content(value, data_folder, (*keys, str(index))) for index, value in enumerate(given)]
    if isinstance(given, os.PathLike):
        return os.fspath(given)
    if isinstance(given, str | int | float | None):
        return given
    if is_a(given, "numpy", "generic"):
        return given.item()
    if hasattr(given, "save_pretrained"):
        raise wrong_type(place, given, "a folder, since a recipe names it. Use `save_pretrained`, and give the path")
    raise wrong_type(place, given, KINDS if is_set else "text, a number, a path, a list or a mapping")


def _lists_sources(given: object, key: str) -> bool:
    """Calibration takes a list of data sets, each of which may be a mapping with a `path`."""
    return key.lower() in ("calibration", "audio") and isinstance(given, list | tuple) and "path" in given[0]


@contextmanager
def as_paths(data: Any) -> Iterator[dict[str, Any]]:
    """One data set, a list of them or a mapping of them, by the names that results give them.

    One that is a mapping with `path` and other keys stays a mapping.
    """
    if isinstance(data, Mapping) and "path" in data:
        with as_paths(data["path"]) as inner:
            yield {name: {**data, "path": path} for name, path in inner.items()}
        return
    if isinstance(data, str | os.PathLike) or is_in_memory(data):
        data = [data]
    if not isinstance(data, list | tuple | Mapping):
        raise wrong_type("the data", data, KINDS)
    paths: dict[str, str | Path] = {}
    with tempfile.TemporaryDirectory(prefix="evomerge") as scratch:
        for key, one in data.items() if isinstance(data, Mapping) else enumerate(data, 1):
            if is_in_memory(one):
                name = str(key) if isinstance(data, Mapping) else f"data {key}" if len(data) > 1 else "data"
                paths[name] = save_rows(one, Path(scratch), name)
            elif isinstance(one, str | os.PathLike):
                paths[str(key if isinstance(data, Mapping) else one)] = os.fspath(one)
            else:
                raise wrong_type("a data set", one, KINDS)
        yield paths


def as_terms(terms: Any) -> list[str]:
    if isinstance(terms, str | os.PathLike):
        return read_terms(Path(terms))
    if not isinstance(terms, Iterable) or is_a(terms, "pandas", "DataFrame"):
        raise wrong_type("`terms`", terms, "a file, a list of texts or one column")
    listed = list(terms)
    for term in listed:
        if not isinstance(term, str):
            raise wrong_type(f"the term {term!r:.40}", term, "text")
    return listed


@contextmanager
def as_reference(model: Any, reference: str | Path | None) -> Iterator[str]:
    """A loaded model is saved, with the files that it lacks from `reference` or from where it was loaded."""
    if isinstance(model, str | os.PathLike):
        yield os.fspath(model)
        return
    if not hasattr(model, "save_pretrained") or not (hasattr(model, "state_dict") or hasattr(model, "task")):
        raise wrong_type("the model", model, "a path, a hub id, or a model or pipeline of Transformers or PEFT")
    with tempfile.TemporaryDirectory(prefix="evomerge") as scratch:
        folder = Path(scratch)
        model.save_pretrained(folder)
        is_whole = is_adapter(open_source(scratch)) or any((folder / name).exists() for name in VOCABULARY_FILES)
        if not (is_whole or reference):
            _complete(folder, getattr(model, "name_or_path", ""))
        yield scratch


def _complete(folder: Path, origin: str) -> None:
    if not origin:
        raise InputError("this model was not loaded from a folder, so its tokenizer is unknown. Give a `reference`.")
    for name, content in ModelLoader()(origin).companions().items():
        if not (folder / name).exists():
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.read_bytes())
