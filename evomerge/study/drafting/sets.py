"""Which sets a domain's entry on the command line stands for."""

import re
from itertools import chain
from pathlib import Path

from evomerge.errors import InputError
from evomerge.files import find_path
from evomerge.speech.readers.audiofolder import find_metadata
from evomerge.speech.source import DataSource
from evomerge.study.drafting.naming import DEV_WORDS, TEST_WORDS, TRAIN_WORDS, words_of

_WORDS = {"dev": DEV_WORDS, "test": TEST_WORDS}
_LISTS = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".gz")
_DEV_WORD = re.compile(rf"(?<![^\W_])({'|'.join(DEV_WORDS)})(?![^\W_])", re.IGNORECASE)
_SHARD = re.compile(r"-\d+-of-\d+.*(?=\.parquet$)")


def find_sets(written: str, split_lone: bool) -> dict[str, Path]:
    """By their keys in a domain: `dev` and `test`, or `data` for one set to be split, and `train` if there is one."""
    sets = _scored_sets(written, split_lone)
    steering = sets.get("dev") or sets.get("data")
    train = steering and _train_beside(steering)
    return {**sets, "train": train} if train and train not in sets.values() else sets


def _train_beside(dev: Path) -> Path | None:
    """The set whose path differs in that word: `train.tsv` for `dev.tsv`, `train/a.csv` for `valid/a.csv`.

    Failing that, the first that also has another format or a longer name: `train/`, or `train-clean-100`.
    """
    twins = [
        dev.parents[depth - 1] / _DEV_WORD.sub(word, str(Path(*dev.parts[-depth:])))
        for depth in range(1, min(len(dev.parts), 3))
        for word in TRAIN_WORDS
    ]
    twins = [twin for twin in twins if twin != dev]
    exact = (one for one in twins if one.exists() or ("*" in one.name and any(one.parent.glob(one.name))))
    alike = (one for twin in twins if twin.name != dev.name for one in _named_like(twin))
    return next(chain(exact, alike), None)


def _named_like(path: Path) -> list[Path]:
    """The sets beside it whose names start with its words. Only a number may follow, since `train_it` is another's."""
    words = _stem_words(path)
    alike = []
    for entry in sorted(path.parent.iterdir()) if path.parent.is_dir() else []:
        own = _stem_words(entry)
        if own[: len(words)] == words and all(word[0].isdigit() for word in own[len(words) :]):
            alike.append(entry)
    return _sets_among(alike)


def _stem_words(path: Path) -> list[str]:
    return [word for word in words_of(_SHARD.sub("", path.name)) if f".{word}" not in _LISTS]


def _scored_sets(written: str, split_lone: bool) -> dict[str, Path]:
    if not find_path(written, [Path.cwd()]) and written.lstrip().startswith("{"):
        raise InputError("here it takes paths. Use --format and --column, and add other keys in the study afterwards.")
    if not find_path(written, [Path.cwd()]) and "," in written:
        return _pair(written)
    path = _existing(written)
    holds_sets = path.is_dir() and not ((path / "wav.scp").exists() or find_metadata(path))
    sets = {split: found for split in _WORDS if holds_sets and (found := _within(path, split))}
    if len(sets) == 2:
        return sets
    lone = next(iter(sets.values()), path)
    named = [split for split in _WORDS if _is_named(lone, split)]
    return {named[0] if len(named) == 1 and not split_lone else "data": lone}


def _pair(written: str) -> dict[str, Path]:
    parts = [part.strip() for part in written.split(",")]
    if len(parts) != 2 or not all(parts):
        raise InputError("write two sets as DEV,TEST. Give each further domain a --data of its own.")
    dev, test = map(_existing, parts)
    if _is_named(dev, "test") and _is_named(test, "dev"):
        raise InputError(f"the search would be tuned on {dev.name}. Write the dev set first: {parts[1]},{parts[0]}.")
    return {"dev": dev, "test": test}


def _existing(written: str) -> Path:
    """A path, or a pattern that some match."""
    DataSource.of(written).located([Path.cwd()])
    return find_path(written, [Path.cwd()]) or Path(written).expanduser().absolute()


def _is_named(path: Path, split: str) -> bool:
    return bool(_WORDS[split].intersection(words_of(path.name)))


def _sets_among(entries: list[Path]) -> list[Path]:
    """Beside a list, a folder of the same name holds its audio."""
    shown = [one for one in entries if not one.name.startswith(".")]
    found = [one for one in shown if one.is_file() and one.suffix.lower() in _LISTS] or list(filter(Path.is_dir, shown))
    return list(dict.fromkeys(one.with_name(_SHARD.sub("-*", one.name)) for one in found))


def _within(folder: Path, split: str) -> Path | None:
    found = _sets_among([entry for entry in sorted(folder.iterdir()) if _is_named(entry, split)])
    if len(found) > 1:
        names = ", ".join(one.name for one in found[:4])
        raise InputError(f"it holds several {split} sets ({names}). Name the two that you mean, as DEV,TEST.")
    return next(iter(found), None)
