"""Which sets a domain's entry on the command line stands for."""

import re
from pathlib import Path

from evomerge.errors import InputError
from evomerge.files import find_path
from evomerge.speech.audiofolder import find_metadata
from evomerge.speech.source import DataSource
from evomerge.starting.naming import DEV_WORDS, TEST_WORDS, TRAIN_WORDS, words_of

_WORDS = {"dev": DEV_WORDS, "test": TEST_WORDS}
_LISTS = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".gz")
_DEV_WORD = re.compile(rf"(?<![^\W_])({'|'.join(DEV_WORDS)})(?![^\W_])", re.IGNORECASE)
_SHARD = re.compile(r"-\d+-of-\d+.*(?=\.parquet$)")


def find_sets(written: str, split_lone: bool) -> dict[str, Path]:
    """By their keys in a domain: `dev` and `test`, or `data` for one set to be split, and `train` if there is one."""
    sets = _scored_sets(written, split_lone)
    train = _train_beside(sets["dev"]) if "dev" in sets else None
    return {**sets, "train": train} if train and train not in sets.values() else sets


def _train_beside(dev: Path) -> Path | None:
    """The set whose path differs only in that word: `train.tsv` for `dev.tsv`, `train/a.csv` for `valid/a.csv`."""
    for depth in range(1, min(len(dev.parts), 3)):
        for word in TRAIN_WORDS:
            own = Path(*dev.parts[-depth:])
            other = dev.parents[depth - 1] / _DEV_WORD.sub(word, str(own))
            is_pattern = "*" in other.name and any(other.parent.glob(other.name))
            if other != dev and (other.exists() or is_pattern):
                return other
    return None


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
    named = [split for split in _WORDS if _says(lone, split)]
    return {named[0] if len(named) == 1 and not split_lone else "data": lone}


def _pair(written: str) -> dict[str, Path]:
    if len(parts := [part.strip() for part in written.split(",")]) != 2 or not all(parts):
        raise InputError("write two sets as DEV,TEST. Give each further domain a --data of its own.")
    dev, test = map(_existing, parts)
    if _says(dev, "test") and _says(test, "dev"):
        raise InputError(f"the search would be tuned on {dev.name}. Write the dev set first: {parts[1]},{parts[0]}.")
    return {"dev": dev, "test": test}


def _existing(written: str) -> Path:
    """A path, or a pattern that some match."""
    DataSource.of(written).located([Path.cwd()])
    return find_path(written, [Path.cwd()]) or Path(written).expanduser().absolute()


def _says(path: Path, split: str) -> bool:
    return bool(_WORDS[split].intersection(words_of(path.name)))


def _within(folder: Path, split: str) -> Path | None:
    named = [entry for entry in sorted(folder.iterdir()) if _says(entry, split) and not entry.name.startswith(".")]
    # Beside a list, a folder of the same name holds its audio.
    found = [one for one in named if one.is_file() and one.suffix.lower() in _LISTS] or list(filter(Path.is_dir, named))
    found = list(dict.fromkeys(one.with_name(_SHARD.sub("-*", one.name)) for one in found))
    if len(found) > 1:
        names = ", ".join(one.name for one in found[:4])
        raise InputError(f"it holds several {split} sets ({names}). Name the two that you mean, as DEV,TEST.")
    return next(iter(found), None)
