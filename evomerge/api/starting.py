"""Writing a first study, and the schemas that help to edit it."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from evomerge.config.documents import Section
from evomerge.config.schemas import json_schema
from evomerge.errors import InputError, suggest
from evomerge.ledger import Ledger
from evomerge.recipes.recipe import Recipe
from evomerge.study.drafting.draft import (
    as_text,
    check_draft,
    draft_command,
    draft_domains,
    draft_models,
    draft_reading,
)
from evomerge.study.drafting.naming import Entries
from evomerge.study.drafting.text import SCHEMA_NAME, study_text
from evomerge.study.file import Study

_DOCUMENTS: Mapping[str, type[Section]] = {"study": Study, "recipe": Recipe}


def init(
    models: Entries,
    data: Entries,
    out: str | Path = "study.yaml",
    *,
    base: str | Path | None = None,
    reference: str | Path | None = None,
    language: Entries = (),
    test_share: float | None = None,
    format: str | None = None,
    columns: Entries = (),
    audio_folder: str | Path | None = None,
    allow_commands: bool = False,
    command: Sequence[str] = (),
    trust_remote_code: bool = False,
    overwrite: bool = False,
) -> Path:
    """Write a commented study, with its JSON Schema beside it. Nothing is written unless a search could start on it.

    `models`, `data`, `language` and `columns` are mappings, or lists of `NAME=VALUE` or `VALUE`. A domain's data is
    `DEV,TEST`, a folder that holds both, or one set. Paths start from the working directory.
    """
    out = Path(out)
    if out.suffix.lower() not in (".yaml", ".yml") or out.is_dir():
        raise InputError(f"--out {out}: name a file that ends in .yaml, such as study.yaml.")
    if out.exists() and not overwrite:
        raise InputError(f"{out} already exists. Choose another name with --out, or replace it with --overwrite.")
    reading = draft_reading(format, columns, audio_folder, allow_commands)
    draft = {
        "domains": draft_domains(data, language, test_share, reading),
        **draft_models(models, base, reference),
        "command": draft_command(command),
        "trust_remote_code": trust_remote_code,
    }
    notes = check_draft(draft)
    ledger = Ledger(out.parent)
    ledger.write_json(out.with_name(SCHEMA_NAME), schema("study"))
    ledger.write_text(out, study_text(as_text(draft, out.parent)))
    for note in notes:
        logging.getLogger("evomerge").warning(note)
    return out


def schema(kind: str) -> dict[str, Any]:
    """The JSON Schema of a `study` or a `recipe`, with the merge methods that are loaded now."""
    if kind.lower() not in _DOCUMENTS:
        raise InputError(f"there is no schema for '{kind}'. {suggest(kind, _DOCUMENTS)}")
    return json_schema(_DOCUMENTS[kind.lower()], f"evomerge {kind.lower()}")
