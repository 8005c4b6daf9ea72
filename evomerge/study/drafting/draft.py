"""A study that is not yet written. Its paths are `Path`s until it is known where it will lie."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evomerge.checkpoints.deltas.adapter_files import declared_base, is_adapter
from evomerge.checkpoints.deltas.task_vector import read_header
from evomerge.checkpoints.runs.trainer import model_of_run
from evomerge.checkpoints.sources import locate, open_source, split_adapter
from evomerge.config.documents import blame
from evomerge.errors import InputError, suggest
from evomerge.files import find_path, write_text
from evomerge.study.drafting.naming import Entries, name_all, parse_entries
from evomerge.study.drafting.sets import find_sets
from evomerge.study.drafting.text import study_text
from evomerge.study.loaded import LoadedStudy


@dataclass(frozen=True)
class _Joined:
    """Text with paths in it, such as `BASE+ADAPTER` or `--config=FILE`."""

    parts: Sequence[str | Path]
    between: str


def draft_models(models: Entries, base: str | Path | None, reference: str | Path | None) -> dict[str, Any]:
    entries = parse_entries(models, "--model")
    if not entries:
        raise InputError("there is nothing to merge. Name each fine-tune with --model.")
    found = [_model(written, "--model") for _, written in entries]
    lasts = (model.parts[-1] for model in found)
    paths = [last if isinstance(last, Path) else Path(last.partition("@")[0]) for last in lasts]
    names = name_all([(name, path) for (name, _), path in zip(entries, paths, strict=True)], "--model")
    return {
        "base_model": _model(str(base), "--base") if base else _common_base([written for _, written in entries]),
        "reference": _model(str(reference), "--reference") if reference else None,
        "models": dict(zip(names, found, strict=True)),
    }


def draft_reading(
    format: str | None, columns: Entries, audio_folder: str | Path | None, allow_commands: bool
) -> dict[str, Any]:
    """The keys that every set gets beside its path."""
    named = parse_entries(columns, "--column")
    for role, column in named:
        if not role:
            raise InputError(f"--column {column}: say what it holds, as in --column text={column}.")
    folder = audio_folder and (find_path(str(audio_folder), [Path.cwd()]) or audio_folder)
    reading = {"format": format, "columns": dict(named), "audio_folder": folder, "allow_commands": allow_commands}
    return {key: value for key, value in reading.items() if value}


def draft_domains(
    data: Entries, languages: Entries, test_share: float | None, reading: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    entries = parse_entries(data, "--data")
    if not entries:
        raise InputError("there is nothing to score on. Name each domain's speech with --data.")
    sets = []
    for _, written in entries:
        with blame(None, f"--data {written}"):
            sets.append(find_sets(written, split_lone=test_share is not None))
    if test_share is not None and not any("data" in own for own in sets):
        raise InputError("--test-share has nothing to split, since every domain has two sets. Remove it.")
    if all(list(own) == ["test"] for own in sets):
        raise InputError("--data names only test sets, which never steer a search. Add dev sets, or --test-share 0.5.")
    firsts = [(name, next(iter(own.values()))) for (name, _), own in zip(entries, sets, strict=True)]
    names = name_all(firsts, "--data")
    spoken = _languages(languages, names)
    return {
        name: {
            **{key: {"path": path, **reading} if reading else path for key, path in own.items()},
            "test_share": test_share if "data" in own else None,
            "language": spoken[name],
        }
        for name, own in zip(names, sets, strict=True)
    }


def draft_command(arguments: Sequence[str]) -> list[object] | str | None:
    """It will run from the study's folder, so the files that it names from here are found first."""
    if isinstance(arguments, str):
        return arguments  # For the study's reader to refuse.

    def found(argument: str, is_program: bool) -> object:
        if os.path.exists(argument):
            return argument if is_program and "/" not in argument else Path.cwd() / argument
        option, _, value = argument.partition("=")
        return _Joined([option, Path.cwd() / value], "=") if os.path.exists(value) else argument

    return [found(str(argument), index == 0) for index, argument in enumerate(arguments)] or None


def check_draft(draft: Mapping[str, Any]) -> list[str]:
    """As a search would before it starts. Returns that search's notes."""
    return open_draft(draft, _as_file).notes


def open_draft(draft: Mapping[str, Any], load: Callable[[Mapping[str, Any]], LoadedStudy]) -> LoadedStudy:
    """Nobody asked for the train sets, so they are taken out of the draft if they are what fails."""
    try:
        return load(draft)
    except InputError as error:
        removed = [domain.pop("train") for domain in draft["domains"].values() if "train" in domain]
        if not removed:
            raise
        study = load(draft)
        study.notes.append(f"The train sets are left out of the study, since they cannot be used: {error}")
        return study


def _as_file(draft: Mapping[str, Any]) -> LoadedStudy:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "study.yaml")
        write_text(file, study_text(as_text(draft, None)))
        try:
            return LoadedStudy(file, {})
        except InputError as error:
            raise InputError(re.sub(rf"^{re.escape(str(file))}, line \d+[,:] ", "", str(error))) from None


def as_text(draft: Any, folder: Path | None) -> Any:
    """With its paths as text: relative to `folder`, or without one absolute."""
    if isinstance(draft, Mapping):
        return {key: as_text(value, folder) for key, value in draft.items() if value is not None}
    if isinstance(draft, list):
        first, *others = (as_text(item, folder) for item in draft)
        # The one list is a command, whose program would otherwise be looked for on PATH.
        return [f"./{first}" if isinstance(draft[0], Path) and "/" not in first else first, *others]
    if isinstance(draft, _Joined):
        return draft.between.join(as_text(part, folder) for part in draft.parts)
    if isinstance(draft, Path):
        return _relative(draft, folder.resolve()) if folder else str(draft)
    return draft


def _relative(path: Path, folder: Path) -> str:
    """Links are kept, unless a `..` follows one. What shares only the root with the study stays absolute."""
    path = path.resolve() if ".." in path.parts and path.resolve() != Path(os.path.normpath(path)).resolve() else path
    if os.path.commonpath([os.path.normpath(path), folder]) == path.anchor != str(folder):
        return os.path.normpath(path)
    relative = os.path.relpath(path, folder)
    return f"./{relative}" if relative.startswith(("~", "-")) else relative


def _model(written: str, flag: str) -> _Joined:
    """A hub id or a registered name stays as it is. A checkpoint is named, so that more training changes nothing."""
    with blame(None, flag):
        located = locate(written, [Path.cwd()])
    path = find_path(written, [Path.cwd()])
    if path and path.is_dir():
        path = model_of_run(path)
    if path and os.path.exists(located) and path.samefile(located):
        return _Joined([path], "+")
    if pair := split_adapter(written):
        return _Joined([part for one in pair for part in _model(one, flag).parts], "+")
    return _Joined([written], "+")


def _common_base(models: Sequence[str]) -> _Joined:
    remedy = "Name the model that they were all tuned from with --base."
    bases: dict[str, str] = {}
    for model in models:
        if declared := _own_base(model):
            try:
                bases.setdefault(locate(declared, [Path.cwd()]), declared)
            except InputError:
                raise InputError(f"the base of {model}, '{declared}', cannot be found. {remedy}") from None
    if len(bases) != 1:
        cause = f"the models name different bases ({', '.join(bases.values())})" if bases else "no model names its base"
        raise InputError(f"{cause}. {remedy}")
    return _model(next(iter(bases.values())), "--base")


def _own_base(model: str) -> str | None:
    """Adapters and task vectors know theirs."""
    if pair := split_adapter(locate(model, [Path.cwd()])):
        return pair[0]
    source = open_source(model)
    if header := read_header(source.path):
        return header.base.reference
    return declared_base(source) if is_adapter(source) else None


def _languages(entries: Entries, domains: Sequence[str]) -> dict[str, str | None]:
    pairs = parse_entries(entries, "--language")
    if [name for name, _ in pairs].count(None) > 1:
        raise InputError(f"--language: say which domain has which, as in --language {domains[0]}={pairs[0][1]}.")
    for name, _ in pairs:
        if name and name not in domains:
            raise InputError(f"--language: no domain has the name '{name}'. {suggest(name, domains)}")
    given = dict(pairs)
    return {name: given.get(name) or given.get(None) for name in domains}
