"""Which token each row of a model's embedding stands for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evomerge.files import read_json

# Whisper's tokenizers spell one special token in two ways.
_SPELLINGS = {"<|nocaptions|>": "<|nospeech|>"}


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model"))


def read_vocabulary(folder: Path) -> dict[int, str]:
    """Empty if the folder has no tokenizer. Like Transformers, this prefers `tokenizer.json`."""
    if (folder / "tokenizer.json").is_file():
        tokenizer = read_json(folder / "tokenizer.json")
        vocabulary = tokenizer.get("model", {}).get("vocab", {})
        # A unigram model lists (token, score) pairs in the order of the rows.
        rows = dict(vocabulary) if isinstance(vocabulary, dict) else {p[0]: i for i, p in enumerate(vocabulary)}
        rows |= {token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())}
    else:
        plain, added, settings = (
            read_json(file) if (file := folder / name).is_file() else {}
            for name in ("vocab.json", "added_tokens.json", "tokenizer_config.json")
        )
        rows = {**own_language(plain, settings), **added}
    return {row: _SPELLINGS.get(token, token) for token, row in rows.items() if isinstance(row, int)}


def own_language(vocabulary: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """MMS keeps a vocabulary for each language in one `vocab.json`."""
    nested = vocabulary.get(settings.get("target_lang", ""))
    return nested if isinstance(nested, dict) else vocabulary
