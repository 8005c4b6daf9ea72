"""Merges whose record lists no files, as the first release wrote them."""

import json
from contextlib import suppress
from pathlib import Path

from evomerge.checkpoints.destination import CARD_NAME, Destination
from evomerge.errors import InputError
from evomerge.files import hash_file, hash_values, read_json

_RECORD_KEYS = {"format", "recipe", "parents", "plugins", "versions", "metadata", "validation"}


def predates_ledgers(model: Destination) -> bool:
    with suppress(InputError):
        record = read_json(model.record_path)
        return "recipe" in record and "written" not in record
    return False


def unchanged_files(model: Destination) -> dict[str, str]:
    """The hashes of such a merge's record and card, where these show no sign of an edit."""
    if not predates_ledgers(model):
        return {}
    checks = {model.record_path: _is_as_dumped, model.path / CARD_NAME: _is_sealed}
    return {file.name: hash_file(file) for file, is_unchanged in checks.items() if is_unchanged(file)}


def _is_as_dumped(file: Path) -> bool:
    record = read_json(file)
    dumped = json.dumps(record, indent=2, ensure_ascii=False) + "\n"
    return record.keys() <= _RECORD_KEYS and file.read_bytes() == dumped.encode()


def _is_sealed(card: Path) -> bool:
    """Such a card's last line is a hash of the rest."""
    if not card.is_file():
        return False
    text, _, seal = card.read_text(encoding="utf-8", errors="replace").rpartition("\n<!--")
    return seal == f" Once this file is edited, evomerge no longer replaces it. {hash_values(text)[:16]} -->\n"
