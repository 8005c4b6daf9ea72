"""FLEURS: `SPLIT.tsv` without a header, and its audio in `audio/SPLIT.tar.gz`, or unpacked."""

from collections.abc import Iterator
from pathlib import Path

from evomerge.files import find_path
from evomerge.speech.archives import Tar, TarMember
from evomerge.speech.readers.columns import text_of, utterance_of
from evomerge.speech.readers.tables import read_rows
from evomerge.speech.recordings import AudioFile
from evomerge.speech.source import Columns, DataSource
from evomerge.speech.utterance import Utterance

_COLUMNS = Columns(audio="2", text="4")  # The fourth is the normalised transcript, and the third the raw one.


def read_fleurs(path: Path, source: DataSource, labelled: bool) -> Iterator[Utterance]:
    homes = [Path(source.audio_folder)] if source.audio_folder else [path.parent / "audio", path.parent]
    folders = [folder for home in homes for folder in (home / path.stem, home)]
    packed = find_path(f"{path.stem}.tar.gz", homes)
    archive = Tar(packed) if packed else None
    columns = _COLUMNS.model_copy(update=source.columns.model_dump(exclude_none=True))
    for place, row in read_rows(path, columns, labelled, cut=True):
        written = text_of(row, "audio", place)
        file = AudioFile(written, folders)
        audio = TarMember(archive, written) if archive and not file.found else file
        yield utterance_of(row, audio, written, place, labelled)
