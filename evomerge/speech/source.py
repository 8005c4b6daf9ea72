"""A data set as users name it: in a study, a recipe or a command."""

import glob
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from evomerge.config.documents import FieldError, Section, parse_yaml
from evomerge.config.schemas import Described, any_case, matching
from evomerge.errors import InputError
from evomerge.files import find_path

Format = Literal[
    "kaldi",
    "nemo",
    "lhotse",
    "common_voice",
    "fleurs",
    "librispeech",
    "audiofolder",
    "parquet",
    "arrow",
    "csv",
    "audio",
]
FORMATS: tuple[str, ...] = get_args(Format)
_OTHER_NAMES = {"espnet": "kaldi", "tsv": "csv", "json": "nemo", "jsonl": "nemo", "commonvoice": "common_voice"}

Share = Annotated[float, Field(gt=0, lt=1)]


def _format_named(written: object) -> str:
    name = str(written).lower().replace("-", "_").replace(" ", "_")
    return _OTHER_NAMES.get(name, name)


def _format_schema() -> dict[str, Any]:
    spellings = [name.replace("_", sign) for name in (*FORMATS, *_OTHER_NAMES) for sign in "_- "]
    return {"anyOf": [{"enum": list(FORMATS)}, matching(f"^{any_case(dict.fromkeys(spellings))}$")]}


class Columns(Section):
    """The names of a table's columns or JSON keys, or without a header their numbers from 1. `none` ignores one."""

    audio: str | None = None
    """The audio file's path, or in Parquet the audio itself."""

    text: str | None = None
    """The transcript."""

    speaker: str | None = None
    """The speaker's name or id."""

    language: str | None = None
    """The clip's language."""

    id: str | None = None
    """The clip's name in results."""

    offset: str | None = None
    """The second of the file at which the clip starts."""

    duration: str | None = None
    """The clip's length in seconds. Without an offset, the file must be so long."""

    end: str | None = None
    """The second of the file at which the clip ends."""

    @property
    def ignores_text(self) -> bool:
        return (self.text or "").lower() == "none"


class DataSource(Section):
    """Where a data set lies, how to read it, and which part of it to use."""

    # A run is known by a dump of its sources, so a default that stored runs lack stays out of that.
    path: str
    """A file or folder, or a pattern such as `data/test-*.parquet`."""

    format: Annotated[Format, BeforeValidator(_format_named), Described(_format_schema)] | None = None
    """By default it is recognised from the path."""

    columns: Columns = Columns()
    """For tables and JSON whose columns do not have the usual names."""

    audio_folder: str | None = None
    """Where relative audio paths start, if not beside the list."""

    language: str | None = None
    """Of all its clips, whatever the data says."""

    blank_text: Literal["missing", "silence"] = Field(
        default="missing", exclude_if=lambda meaning: meaning == "missing"
    )
    """What a blank transcript means. A clip whose transcript is missing is left out."""

    limit: PositiveInt | None = None
    """Use only so many clips, drawn at random."""

    seed: Annotated[int, Field(ge=0)] = 0
    """For `limit`, and for a split into dev and test."""

    allow_commands: bool = False
    """Run the shell commands that a Kaldi or Lhotse set gives in place of audio files."""

    test_share: Share | None = None
    """With `part`: split the set, and give this share of its clips to test."""

    part: Literal["dev", "test"] | None = None
    """With `test_share`: the side of the split to use."""

    half: bool = Field(default=False, exclude_if=lambda half: not half)
    """Use a random half of what `limit` and `part` leave. A search calibrates on such a half of a dev set."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.part is None) != (self.test_share is None):
            raise FieldError(
                "`part` and `test_share` go together here. For both parts, put `test_share` beside a domain's `data`."
            )
        return self

    @classmethod
    def of(cls, written: "str | Path | Mapping[str, Any] | DataSource") -> "DataSource":
        """From a command line or a call. Text in braces is a mapping in YAML."""
        if isinstance(written, str) and written.startswith("{") and not os.path.exists(written):
            try:
                written = parse_yaml(written, "the data set")
            except InputError:
                raise InputError(f"{written} is not a mapping. Write it like '{{path: x.csv, limit: 9}}'.") from None
        if isinstance(written, Mapping):
            written = {key: str(value) if isinstance(value, Path) else value for key, value in written.items()}
        return written if isinstance(written, DataSource) else cls.parse(_spelt_out(written))

    def located(self, folders: Sequence[Path]) -> Self:
        """With absolute paths, from the first of `folders` that has them."""
        found = {"path": _absolute(self.path, folders)}
        if self.audio_folder:
            found["audio_folder"] = _absolute(self.audio_folder, [*folders, Path(found["path"]).parent])
        return self.model_copy(update=found)

    def paths(self) -> list[Path]:
        """Of a located source."""
        return [Path(path) for path in ([self.path] if os.path.exists(self.path) else sorted(glob.glob(self.path)))]

    def audio_folders(self, *usual: Path) -> tuple[Path, ...]:
        return (Path(self.audio_folder),) if self.audio_folder else (*usual, Path.cwd())


def _absolute(written: str, folders: Sequence[Path]) -> str:
    if path := find_path(written, folders):
        # A link to a file stays one, since its name and its neighbours matter: a hub's cache is made of such.
        return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
    for folder in folders if "*" in written else ():
        if glob.glob(pattern := os.path.join(glob.escape(str(folder.resolve())), os.path.expanduser(written))):
            return pattern
    if os.path.isabs(written):
        raise InputError(f"{written}: No such file or directory. Check the path.")
    places = " or ".join(dict.fromkeys(str(folder.resolve()) for folder in folders))
    raise InputError(f"there is no file '{written}' (looked from {places}). Correct the path.")


def _spelt_out(written: object) -> object:
    return {"path": str(written)} if isinstance(written, str | int | Path) else written


SourceEntry = Annotated[DataSource, BeforeValidator(_spelt_out, json_schema_input_type=str | DataSource)]
"""As users write it: in full, or as a bare path."""
