"""Names for models, with their content hashes and lineage."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.names import NAME, Entry, Kind, Names, Origin, Relation, names_path, read_names
from evomerge.checkpoints.private import public_name
from evomerge.checkpoints.sources import locate, split_adapter
from evomerge.errors import InputError, suggest
from evomerge.files import hash_values, make_folder, read_json, write_json
from evomerge.store.model_entries import describe


@dataclass(frozen=True)
class Ancestor:
    """A model in the lineage of a registered one."""

    name: str | None
    """None if it is not registered."""

    reference: str
    relation: Relation
    parents: tuple["Ancestor", ...]


@dataclass(frozen=True)
class RegisteredModel:
    """A model that has a name in the registry."""

    name: str
    reference: str
    """The path, or the hub id with its commit, that the name stands for."""

    kind: Kind
    sha256: str
    """That of its weight file. Of several, it is a hash of their hashes."""

    files: Mapping[str, str]
    """The SHA-256 of each file that is watched for changes, by path."""

    problem: str | None
    """Set if its files are no longer those that were registered. The name is then refused."""

    parents: tuple[Ancestor, ...]
    note: str
    added: str


class ModelRegistry:
    """The registered names. Writers take turns, and readers need no lock, since the file is replaced in one step."""

    def add(self, name: str, model: str, parents: Sequence[str], note: str, overwrite: bool) -> RegisteredModel:
        if not NAME.fullmatch(name):
            raise InputError(
                f"'{name}' cannot be a model's name. Start with a letter, and go on with letters, digits, `.`, `_` "
                "or `-`. The name comes before the model."
            )
        _check_free(name, read_names(), overwrite)
        reference = locate(model, [Path.cwd()])
        declared = [_declared(parent) for parent in parents]
        if split_adapter(reference):
            _ = ModelLoader()(reference).tensors  # Refuses parts that do not fit.
        entry = describe(reference)  # Hashing is slow, so it is done before the lock is taken.
        for parent in declared:
            if _same(parent, entry):
                raise InputError(f"--parent {parent.reference} is the model itself. Name what it was made from.")
        # What the user declares stands in for what the files say of the same parent.
        found = [p for p in entry.parents if not any(_is_one(p, d) for d in declared)]
        with self._editing() as entries:
            _check_free(name, entries, overwrite)
            entries[name] = entry.model_copy(update={"parents": found + declared, "note": note})
        return _view(name, entries)

    def remove(self, name: str) -> None:
        with self._editing() as entries:
            _check_known(name, entries)
            del entries[name]

    def find(self, name: str) -> RegisteredModel:
        _check_known(name, entries := read_names())
        return _view(name, entries)

    def models(self) -> list[RegisteredModel]:
        entries = read_names()
        return [_view(name, entries) for name in sorted(entries)]

    @contextmanager
    def _editing(self) -> Iterator[dict[str, Entry]]:
        path = names_path()
        make_folder(path.parent)
        with FileLock(path.with_suffix(".lock")):
            yield (entries := read_names())
            stored = read_json(path) if path.exists() else {}
            write_json(path, stored | Names(models=dict(sorted(entries.items()))).model_dump())


def _check_free(name: str, entries: Mapping[str, Entry], overwrite: bool) -> None:
    if name in entries and not overwrite:
        raise InputError(
            f"'{name}' already stands for {entries[name].reference}. Choose another name, or replace it with "
            "--overwrite."
        )


def _check_known(name: str, entries: Mapping[str, Entry]) -> None:
    if name not in entries:
        remedy = suggest(name, entries) if entries else "Add one with `evomerge models add NAME MODEL`."
        raise InputError(f"no model is registered as '{name}'. {remedy}")


def _declared(parent: str) -> Origin:
    """A parent on the hub is not downloaded just to be hashed."""
    reference = locate(parent, [Path.cwd()])
    weights = describe(reference).weights if Path(reference).is_absolute() else []
    return Origin(relation="declared", reference=reference, weights=weights)


def _is_one(a: Origin, b: Origin) -> bool:
    return a.reference == b.reference or bool(a.weights and a.weights == b.weights)


def _same(origin: Origin, entry: Entry) -> bool:
    """By content where that is known, so that a parent is recognised after a move, and not after a retraining."""
    if origin.weights:
        return origin.weights == entry.weights
    return origin.reference in (entry.reference, re.sub(r"@[0-9a-f]{40}$", "", entry.reference))


def _name_of(origin: Origin, entries: Mapping[str, Entry]) -> str | None:
    # An adapter or a task vector is registered alone, but a merge records it together with its base's files.
    changes = (name for name, entry in entries.items() if entry.kind in ("adapter", "task vector"))
    applied = [name for name in changes if set(entries[name].weights) < set(origin.weights)]
    twins = [name for name, entry in entries.items() if _same(origin, entry)] or applied
    return max(
        twins, key=lambda name: public_name(entries[name].reference) == public_name(origin.reference), default=None
    )


def _ancestors(name: str, entries: Mapping[str, Entry]) -> tuple[Ancestor, ...]:
    others = {other: entry for other, entry in entries.items() if other != name}  # So that a circle ends.
    ancestors = []
    for origin in entries[name].parents:
        if parent := _name_of(origin, others):
            ancestors.append(Ancestor(parent, entries[parent].reference, origin.relation, _ancestors(parent, others)))
        else:
            ancestors.append(Ancestor(None, origin.reference, origin.relation, ()))
    return tuple(ancestors)


def _view(name: str, entries: Mapping[str, Entry]) -> RegisteredModel:
    entry = entries[name]
    return RegisteredModel(
        name=name,
        reference=entry.reference,
        kind=entry.kind,
        sha256=entry.weights[0] if len(entry.weights) == 1 else hash_values(entry.weights),
        files={path: file.sha256 for path, file in entry.files.items()},
        problem=entry.problem(),
        parents=_ancestors(name, entries),
        note=entry.note,
        added=entry.added,
    )
