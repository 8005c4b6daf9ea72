"""Removing a data set's transcripts from a run folder. Its figures stay, and a search decodes again what it needs."""

import json
from collections.abc import Callable
from pathlib import Path

from evomerge.errors import InputError
from evomerge.files import read_json, read_text, write_json, write_text
from evomerge.store.cache import overlaps
from evomerge.store.run_folder import RunFolder
from evomerge.store.summary import Summary

IsForgotten = Callable[[str, str], bool]
"""Takes a split and a domain."""


def forgotten_sets(folder: RunFolder, data: Path | None) -> IsForgotten:
    """Those at or under `data`, or without it all."""
    sets = folder.record().sets
    if data is None:
        return lambda split, domain: True
    if not sets:
        raise InputError(
            f"{folder.path} does not record where its sets lie. Run its command again, which adds that, or name no "
            "data set, to remove all of its transcripts."
        )
    return lambda split, domain: domain in sets.get(split, {}) and overlaps(sets[split][domain], data)


def forget(folder: RunFolder, is_forgotten: IsForgotten) -> int:
    """Returns how many transcripts there were. The caller holds the lock, and writes the report anew."""
    removed = sum(_without_rows(file, is_forgotten) for file in _results(folder))
    if folder.labels.is_file():
        content = read_json(folder.labels)
        kept = {name: one for name, one in content.get("domains", {}).items() if not is_forgotten("dev", name)}
        write_json(folder.labels, content | {"domains": kept})
    if removed and (decoder := folder.path / "decoder.json").is_file():  # It does not say whose clips they are.
        write_json(decoder, read_json(decoder) | {"transcripts": {}})

    def without_words(summary: Summary) -> object:
        examples = [one for one in summary.examples if not is_forgotten(one.split, one.domain)]
        terms = [one for one in summary.terms if not is_forgotten(one.split, one.domain)]
        return summary.model_copy(update={"examples": examples, "terms": terms}).model_dump()

    if folder.interim.exists() and (summary := folder.read_summary(interim=True)):
        write_json(folder.interim, without_words(summary))
    if summary := folder.read_summary():
        folder.ledger.write_json(folder.summary, without_words(summary))
    return removed


def kept_copies(folder: RunFolder) -> list[Path]:
    """Of results that the user may have edited, and of data that was given in memory. They are the user's own."""
    names = ("results", "summary", "report", "tables/terms")
    earlier = [path for name in names for path in folder.path.glob(f"{name}.earlier-*")]
    return sorted([*earlier, *folder.given_data.glob("*.parquet")])


def _results(folder: RunFolder) -> list[Path]:
    return [file for part in ("utterances", "screening") for file in sorted(folder.path.glob(f"{part}/*.*.jsonl"))]


def _without_rows(file: Path, is_forgotten: IsForgotten) -> int:
    """A file that is left empty stays, since it shows that the run has been scored."""
    split = file.name.split(".")[1]
    lines = [line for line in read_text(file).split("\n") if line]
    try:
        kept = [line for line in lines if not is_forgotten(split, json.loads(line)["domain"])]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{file} is damaged. Delete it, and run this again.") from None
    if len(kept) < len(lines):
        write_text(file, "".join(f"{line}\n" for line in kept))
    return len(lines) - len(kept)
