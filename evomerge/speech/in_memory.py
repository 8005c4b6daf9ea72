"""Data that a program holds: a `datasets.Dataset`, a DataFrame or a list of rows. It is read by way of Parquet."""

import hashlib
import io
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from evomerge.errors import InputError
from evomerge.files import staged

KINDS = "a path, a datasets.Dataset, a pandas.DataFrame or a list of rows"
_AUDIO = "a path, a file's bytes, or a mapping with `array` and `sampling_rate`"


def is_in_memory(data: object) -> bool:
    is_list = isinstance(data, list | tuple) and bool(data) and isinstance(data[0], Mapping)
    return is_list or is_a(data, "datasets", "Dataset") or is_a(data, "pandas", "DataFrame")


def is_a(value: object, package: str, name: str) -> bool:
    """Without importing the package."""
    return any((kind.__module__.partition(".")[0], kind.__name__) == (package, name) for kind in type(value).__mro__)


def save_rows(data: Any, folder: Path, name: str) -> Path:
    """The file is named by its content, so the same data gives the same path. Messages call it `name`."""
    import pyarrow.parquet

    rows = [_plain_row(row, f"{name}, row {number}") for number, row in enumerate(_rows_of(data), 1)]
    if not rows:
        raise InputError(f"{name}: it has no rows. Give it some.")
    columns = {}
    for key in dict.fromkeys(key for row in rows for key in row):
        try:
            columns[key] = pyarrow.array([row.get(key) for row in rows])
        except (pyarrow.ArrowException, OverflowError):
            raise InputError(f"{name}: `{key}` holds values of several types. Give them one.") from None
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), content, row_group_size=64)
    path = folder / f"{hashlib.sha256(content.getbuffer()).hexdigest()[:16]}.parquet"
    if not path.exists():
        with staged(path) as new:
            new.write_bytes(content.getbuffer())
    return path


def _rows_of(data: Any) -> Iterable[Any]:
    if is_a(data, "datasets", "Dataset"):  # As Arrow, in which its audio is not decoded.
        if data.format["type"] == "custom":
            raise InputError("this Dataset has a transform, which would be passed over. Apply it with `map`.")
        return (row for batch in data.with_format("arrow").iter(batch_size=64) for row in batch.to_pylist())
    if is_a(data, "pandas", "DataFrame"):
        return data.astype(object).where(data.notna(), None).to_dict("records")
    return data


def _plain_row(row: object, place: str) -> dict[str, object]:
    """Its audio, and what a table can hold. Features, labels and the like are left out."""
    if not isinstance(row, Mapping):
        raise InputError(f"{place}: a row is a mapping such as {{'audio': PATH, 'text': TEXT}}, not {row!r:.40}.")
    plain: dict[str, object] = {}
    for key, value in row.items():
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, os.PathLike):
            plain[str(key)] = os.path.abspath(value)
        elif isinstance(value, str | bytes | int | float | None):
            plain[str(key)] = None if isinstance(value, float) and math.isnan(value) else value
        elif isinstance(value, Mapping) and {"array", "bytes", "path"} & value.keys():
            plain[str(key)] = _audio(value, place)
        elif str(key).lower() == "audio":
            if not (isinstance(value, Sequence) or hasattr(value, "__array__")):
                raise InputError(f"{place}: `{key}` must be {_AUDIO}, not {type(value).__name__}.")
            plain[str(key)] = _audio({"array": value, "sampling_rate": row.get("sampling_rate")}, place)
    return plain


def _audio(audio: Mapping[str, Any], place: str) -> dict[str, object]:
    """As `datasets.Audio` stores it."""
    path = audio.get("path") and os.fspath(audio["path"])
    if audio.get("array") is None:
        return {"bytes": audio.get("bytes"), "path": path}
    if not audio.get("sampling_rate"):
        raise InputError(f"{place}: its samples have no `sampling_rate`. Give the audio as {_AUDIO}.")
    samples = np.asarray(audio["array"])
    if samples.dtype == np.int16:
        samples = samples / 2**15
    if samples.dtype.kind != "f" or samples.ndim not in (1, 2):
        raise InputError(f"{place}: its samples must be one or several channels of floats, or of 16-bit integers.")
    frames = samples.T if samples.ndim == 2 and len(samples) < samples.shape[1] else samples
    # The format AU, since a WAV file of floats holds the time at which it was written.
    soundfile.write(file := io.BytesIO(), frames.astype(np.float32), int(audio["sampling_rate"]), "FLOAT", format="AU")
    return {"bytes": file.getvalue(), "path": path}
