"""What recipes and studies say of calibration and of the refit."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from evomerge.checkpoints.layout import WHOLE_MODEL, check_module_name
from evomerge.checkpoints.references import Reference
from evomerge.config.documents import FieldError, Section, blame
from evomerge.errors import InputError
from evomerge.files import find_path, hash_values
from evomerge.limits import ADAPTER_RANK
from evomerge.speech.source import SourceEntry


def _check_digest(digest: str) -> str:
    if not re.fullmatch("[0-9a-fA-F]{64}", digest):
        raise FieldError("a SHA-256 has 64 hexadecimal digits. Copy all of it, or remove the key.")
    return digest


Sha256 = Annotated[str, AfterValidator(_check_digest)]


def _listed(written: object) -> list[object]:
    return written if isinstance(written, list) else [written]


Manifests = Annotated[
    list[SourceEntry],
    BeforeValidator(_listed, json_schema_input_type=SourceEntry | list[SourceEntry]),
    Field(min_length=1),
]


class Calibration(Section):
    """A model's audio for data-aware methods, or the statistics that were computed from it."""

    audio: Manifests | None = None
    """A data set, or a list of them. It needs no transcripts."""

    language: str | None = None
    """Of the audio."""

    clips: PositiveInt = 16
    """From each data set."""

    statistics: str | None = None
    """Used if the file is there, and else computed from the audio."""

    sha256: Sha256 | None = None
    """Pins the statistics."""

    directions: bool | None = None
    """Whether regmean is solved once, so that `statistics` holds every model's direction. By default, by size."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.audio or self.statistics):
            raise FieldError("it names neither `audio` nor `statistics`. Add one.")
        return self

    def located(self, folders: Sequence[Path]) -> Self:
        """With absolute paths. What is not found is left out, provided that the rest will do."""
        stored = self.statistics and find_path(self.statistics, folders)
        lost = f"there is no file '{self.statistics}'"
        try:
            audio = [source.located(folders) for source in self.audio or ()]
        except InputError as error:
            if not stored:
                raise InputError(f"{lost}, and {error}" if self.statistics else str(error)) from None
            audio = []
        if not (stored or audio):
            places = " or ".join(dict.fromkeys(str(folder.resolve()) for folder in folders))
            raise InputError(f"{lost} (looked from {places}). Correct the path.")
        return self.model_copy(update={"audio": audio or None, "statistics": str(stored.resolve()) if stored else None})


def _spelt_out(written: object) -> object:
    if isinstance(written, str | list):
        return {"statistics" if str(written).lower().endswith(".safetensors") else "audio": written}
    return {"audio": written} if isinstance(written, dict) and "path" in written else written


CalibrationEntry = Annotated[Calibration, BeforeValidator(_spelt_out, json_schema_input_type=Manifests | Calibration)]
"""As users write it: in full, or as a bare path or data source."""


class Teacher(Section):
    """A model that a refit follows, and its audio."""

    model: Reference
    """The model whose activations the merge is to follow."""

    audio: Manifests
    """On which it is followed. It needs no transcripts."""

    language: str | None = None
    """Of the audio."""

    clips: PositiveInt = 64
    """How many from each set."""

    emphasis: Annotated[float, Field(gt=0, le=1e3)] = 1.0
    """How much it counts beside the other teachers."""

    @property
    def calibration(self) -> Calibration:
        return Calibration(audio=self.audio, language=self.language, clips=self.clips)


LARGEST_SHARE = 10
_Share = Annotated[float, Field(ge=0, le=LARGEST_SHARE)]


def _check_modules(share: float | dict[str, float]) -> float | dict[str, float]:
    for name in share if isinstance(share, dict) else ():
        check_module_name(name, name)
    return share


class Refit(Section):
    """The correction of a merge's linear layers, so that it follows each teacher on that teacher's audio."""

    teachers: Annotated[list[Teacher], Field(min_length=1)]
    """Each has a model and its audio."""

    catch_up: Annotated[float, Field(ge=0, le=1)] = 0.6
    """The share of the earlier layers' error that each layer tries to undo."""

    ridge: Annotated[float, Field(ge=1e-4, le=1e9)] = 0.2
    """The pull towards the uncorrected merge."""

    steps: Annotated[int, Field(ge=0, le=100_000)] = 0
    """Of distillation, with which it ends."""

    rank: Annotated[int, Field(ge=1, le=ADAPTER_RANK)] | None = None
    """That each corrected layer's change from `base_model` may have. Later layers make up for what this loses."""

    share: Annotated[_Share | dict[str, _Share], AfterValidator(_check_modules)] = 1.0
    """How much of the corrections is added: one number, or one for each module that is not to have all."""

    corrections: str | None = None
    """Used if the file is there, and else computed from the teachers' audio."""

    sha256: str | None = None
    """Pins the corrections."""

    def key(self, merge: str, teachers: Sequence[str]) -> str:
        """Given the fingerprints of the models, a hash of all that stored corrections must have been made for."""
        audio = [(t.clips, t.emphasis, [one.language or t.language for one in t.audio]) for t in self.teachers]
        limit = self.rank and f"rank {self.rank}"
        return hash_values(merge, teachers, audio, self.catch_up, self.ridge, *filter(None, [self.steps, limit]))

    def share_in(self, modules: Sequence[str]) -> float:
        """For a tensor of these modules, the most specific first."""
        if not isinstance(self.share, dict):
            return self.share
        return next((self.share[module] for module in (*modules, WHOLE_MODEL) if module in self.share), 1.0)

    def located(self, folders: Sequence[Path], file: Path | None) -> Self:
        """With absolute paths. The audio is needed only if the corrections are not found."""
        stored = self.corrections and find_path(self.corrections, folders)
        teachers = []
        for index, teacher in enumerate(self.teachers):
            with suppress(InputError) if stored else blame(file, "refit", "teachers", index, "audio"):
                teacher = teacher.model_copy(update={"audio": teacher.calibration.located(folders).audio})
            teachers.append(teacher)
        return self.model_copy(update={"teachers": teachers, "corrections": str(stored.resolve()) if stored else None})
