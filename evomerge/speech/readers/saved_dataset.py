"""A folder of `datasets.Dataset.save_to_disk`: Arrow files, which `state.json` lists."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evomerge.errors import InputError
from evomerge.files import read_json
from evomerge.limits import MANIFEST_LINES
from evomerge.speech.readers.columns import Row
from evomerge.speech.readers.manifest_text import PAST_THE_LIMIT
from evomerge.speech.readers.parquet import Group, read_columns
from evomerge.speech.recordings import Unreadable
from evomerge.speech.source import DataSource
from evomerge.speech.utterance import Utterance

_AGAIN = "Save the data set again."


def is_saved_dataset(folder: Path) -> bool:
    has_state = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_state or (folder / "dataset_dict.json").is_file()


def read_saved_dataset(path: Path, source: DataSource, labelled: bool) -> Iterator[Utterance]:
    if (path / "dataset_dict.json").is_file():
        splits = ", ".join(sorted(state.parent.name for state in path.glob("*/state.json")))
        raise InputError(f"{path} is not itself a data set. Name one in it: {splits:.400}.")
    listed = read_json(path / "state.json").get("_data_files")
    for entry in listed if isinstance(listed, list) and listed else [None]:
        match entry:
            case {"filename": str(name)} if name == Path(name).name:
                yield from _read_file(path / name, source, labelled)
            case _:
                raise InputError(f"{path / 'state.json'} does not list the files beside it. {_AGAIN}")


def _read_file(path: Path, source: DataSource, labelled: bool) -> Iterator[Utterance]:
    table = _mapped(path, InputError)
    if len(table) > MANIFEST_LINES:
        raise InputError(f"{path}: it has more than {MANIFEST_LINES:,} rows, {PAST_THE_LIMIT}")
    flat = table.flatten()

    def rows(chosen: dict[str, str], embedded: str | None) -> Iterator[tuple[str, Row]]:
        cells = {role: flat[name].to_pylist() for role, name in chosen.items() if name in flat.column_names}
        group = _File(path, 0, embedded or "")
        for at in range(len(flat)):
            row = {role: cells[role][at] if role in cells else None for role in chosen}
            yield f"{path}, row {at + 1}", {**row, "group": group, "at": at}

    leaves = {field.name for field in flat.schema if "list" not in str(field.type) or field.name.endswith(".array")}
    return read_columns(path, table.schema, leaves, rows, source, labelled)


def _mapped(path: Path, failure: type[Exception]) -> Any:
    import pyarrow

    try:
        table = pyarrow.ipc.open_stream(pyarrow.memory_map(str(path))).read_all()
        table.validate()
    except (pyarrow.ArrowException, OSError) as error:
        raise failure(f"{path} is not a readable Arrow file ({error}). {_AGAIN}") from None
    return table


class _File(Group):
    """The audio of a whole file, which is mapped and not read."""

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_cells"}

    def cell(self, at: int) -> bytes | None:
        if "_cells" not in vars(self):
            self._cells = _mapped(self.path, Unreadable).flatten()[self._column]
        return self._cells[at].as_py()
