"""A model folder's README.md. Its last line is a hash of the rest, which tells our own card from an edited one."""

from pathlib import Path

from evomerge.files import hash_values, write_text

CARD_NAME = "README.md"


def write_card(folder: Path, text: str) -> bool:
    """False if someone else's is there, which is left as it is."""
    path = folder / CARD_NAME
    if path.exists() and not is_own_card(path):
        return False
    write_text(path, _sealed(text))
    return True


def is_own_card(path: Path) -> bool:
    if path.name != CARD_NAME or not path.is_file():
        return False
    content = path.read_text(encoding="utf-8", errors="replace")
    return content == _sealed(content.rpartition("\n<!--")[0])


def _sealed(text: str) -> str:
    return f"{text}\n<!-- Once this file is edited, evomerge no longer replaces it. {hash_values(text)[:16]} -->\n"
