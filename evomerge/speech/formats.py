"""The way in for speech data: any source becomes utterances, and no audio is opened."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from evomerge.errors import InputError
from evomerge.limits import MANIFEST_LINES, TRANSCRIPT_CHARACTERS
from evomerge.speech.readers.audiofolder import METADATA, find_metadata, read_audiofolder, read_bare_audio
from evomerge.speech.readers.common_voice import read_common_voice
from evomerge.speech.readers.fleurs import read_fleurs
from evomerge.speech.readers.json_objects import read_records
from evomerge.speech.readers.kaldi import read_kaldi
from evomerge.speech.readers.lhotse import read_lhotse
from evomerge.speech.readers.librispeech import SUFFIX, find_transcripts, read_librispeech
from evomerge.speech.readers.manifest_text import PAST_THE_LIMIT, read_manifest_text
from evomerge.speech.readers.missing_values import NoTranscripts, transcribed
from evomerge.speech.readers.nemo import read_nemo
from evomerge.speech.readers.parquet import find_shards, read_parquet
from evomerge.speech.readers.saved_dataset import is_saved_dataset, read_saved_dataset
from evomerge.speech.readers.tables import first_rows, read_csv
from evomerge.speech.recordings import AUDIO_SUFFIXES, AudioFile
from evomerge.speech.sampling import split, subsample
from evomerge.speech.source import FORMATS, Columns, DataSource, Format
from evomerge.speech.utterance import Utterance

_READERS: dict[Format, Callable[[Path, DataSource, bool], Iterable[Utterance]]] = {
    "kaldi": read_kaldi,
    "nemo": read_nemo,
    "lhotse": read_lhotse,
    "common_voice": read_common_voice,
    "fleurs": read_fleurs,
    "librispeech": read_librispeech,
    "audiofolder": read_audiofolder,
    "parquet": read_parquet,
    "arrow": read_saved_dataset,
    "csv": read_csv,
    "audio": read_bare_audio,
}
_JSON = (".json", ".jsonl", ".ndjson", ".json.gz", ".jsonl.gz", ".manifest")
_TABLES = (".csv", ".tsv", ".txt")
_FILES_ONLY = ("nemo", "lhotse", "common_voice", "fleurs", "csv")
_WITHOUT_COLUMNS = ("kaldi", "lhotse", "librispeech", "audio")
_LHOTSE_KEYS = ({"supervisions"}, {"tracks", "type"}, {"sources", "sampling_rate"}, {"recording_id", "channel"})
"""Of cuts, and of the other manifests, which its reader refuses by name."""

_FIRST_LINES = 100


def read_data(source: DataSource | Path | str, language: str | None = None, labelled: bool = True) -> list[Utterance]:
    """`language` overrides what the data says. If it is not `labelled`, transcripts are neither needed nor kept."""
    source = DataSource.of(source).located([Path.cwd()])
    try:
        listed = (one for path in source.paths() for one in _read(path, source, labelled))
        utterances = list(_named_apart(_within_limits(listed)))
    except NoTranscripts as error:
        is_true_of_all = all(_lacks_transcripts(path, source) for path in source.paths())
        raise (error if is_true_of_all else InputError(str(error))) from None
    except OSError as error:
        raise InputError(f"{error.filename or source.path}: {error.strerror}. Check the path.") from None
    if not utterances:
        raise InputError(f"{source.path}: it lists no utterances. Check the path, and `format` if you state it.")
    _check_spans(utterances)
    if source.limit:
        utterances = subsample(utterances, source.limit, source.seed)
    if source.part and source.test_share:
        utterances = split(utterances, source.test_share, source.seed)[source.part]
    if source.half:
        utterances = subsample(utterances, max(1, len(utterances) // 2), source.seed + 1)
    if labelled:  # After the split, which must be the same for whoever reads the audio alone.
        utterances = transcribed(utterances, source)
    language = source.language or language
    return [replace(one, language=language) for one in utterances] if language else utterances


def recognise(path: Path) -> Format:
    """A folder that is nothing else is bare audio."""
    name = path.name.lower()
    if path.is_dir():
        if (path / "wav.scp").exists():
            return "kaldi"
        if is_saved_dataset(path):
            return "arrow"
        if find_metadata(path):
            return "audiofolder"
        if any(find_transcripts(path)):
            return "librispeech"
        return "parquet" if any(find_shards(path)) else "audio"
    if name.endswith(".scp") or (name in ("text", "segments") and path.with_name("wav.scp").exists()):
        return "kaldi"
    if name in METADATA:
        return "audiofolder"
    if name.endswith(SUFFIX):
        return "librispeech"
    if name.endswith(".parquet"):
        return "parquet"
    if name.endswith(AUDIO_SUFFIXES):
        return "audio"
    if name.endswith(_JSON):
        keys = {key.strip().lower() for _, record in islice(read_records(path), 1) for key in record}
        return "lhotse" if "audio_filepath" not in keys and any(own <= keys for own in _LHOTSE_KEYS) else "nemo"
    if name.endswith(_TABLES):
        return _kind_of_table(path)
    raise InputError(f"{path}: its name does not tell its format. State `format`, one of: {', '.join(FORMATS)}.")


def _kind_of_table(path: Path) -> Format:
    lines = read_manifest_text(path).split("\n", _FIRST_LINES)[:_FIRST_LINES]
    rows = [[cell.lower() for cell in cells] for *_, cells in first_rows(lines)]
    if any({"client_id", "path", "sentence"} <= set(cells) for cells in rows):
        return "common_voice"
    headed = any({"text", "transcription", "transcript", "sentence"} & set(cells) for cells in rows)
    fleurs = (len(c) >= 7 and c[0][:1].isdigit() and c[1].endswith(".wav") and c[5][:1].isdigit() for c in rows)
    return "fleurs" if any(fleurs) and not headed else "csv"


def _read(path: Path, source: DataSource, labelled: bool) -> Iterable[Utterance]:
    if labelled and source.columns.ignores_text:
        raise NoTranscripts(f"{path}: it needs transcripts, which `text: none` ignores. Remove that from `columns`.")
    kind = source.format or recognise(path)
    if path.is_dir() and (kind in _FILES_ONLY or (kind == "audio" and labelled)) and (sets := _sets_in(path)):
        raise InputError(f"{path} is not itself a data set. Name one in it: {', '.join(sets):.400}.")
    columnless = Columns(text=source.columns.text) if source.columns.ignores_text else Columns()
    if kind in _WITHOUT_COLUMNS and source.columns != columnless:
        raise InputError(f"{path}: the format {kind} has no columns. Remove `columns`, or state another `format`.")
    named_audio = not (source.columns.audio or "1").isdecimal()
    return _READERS["csv" if kind == "fleurs" and named_audio else kind](path, source, labelled)


def _lacks_transcripts(path: Path, source: DataSource) -> bool:
    try:
        next(iter(_read(path, source, labelled=True)), None)
    except NoTranscripts:
        return True
    return False


def _sets_in(folder: Path) -> list[str]:
    entries = [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]
    lists = (*_JSON, ".csv", ".tsv")
    return [e.name for e in entries if (recognise(e) != "audio" if e.is_dir() else e.name.lower().endswith(lists))]


def _check_spans(utterances: list[Utterance]) -> None:
    """Times in columns of unusual names would go unread. A stray duplicate is common, but most of a set is not."""
    endless = defaultdict(list)
    for one in utterances:
        if one.duration is None and isinstance(one.audio, AudioFile):
            endless[one.audio.listing, one.channels].append(one)
    clashing = [one for own in endless.values() if len({(o.offset, o.text) for o in own}) > 1 for one in own]
    if 2 * len(clashing) > len(utterances):
        raise InputError(
            f"{clashing[1].place}: this clip and that of {clashing[0].place} both run to the end of "
            f"{clashing[0].audio}, with other words. If they are parts of it, name the columns with their times in "
            "seconds: `columns: {offset: NAME, end: NAME}`."
        )


def _within_limits(utterances: Iterable[Utterance]) -> Iterator[Utterance]:
    for count, utterance in enumerate(utterances, 1):
        if count > MANIFEST_LINES:
            raise InputError(f"{utterance.place}: the set has more than {MANIFEST_LINES:,} clips, {PAST_THE_LIMIT}")
        if len(utterance.text) > TRANSCRIPT_CHARACTERS:
            raise InputError(
                f"{utterance.place}: its transcript has more than {TRANSCRIPT_CHARACTERS:,} characters, which is the "
                "limit. Cut the clip into several."
            )
        yield utterance


def _named_apart(utterances: Iterable[Utterance]) -> Iterator[Utterance]:
    uses: Counter[str] = Counter()
    for utterance in utterances:
        name = utterance.id
        uses[name] += 1
        yield utterance if uses[name] == 1 else replace(utterance, id=f"{name}#{uses[name]}")
