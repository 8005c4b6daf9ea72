"""Which token each row of a model's embedding stands for."""

from collections.abc import Mapping
from typing import Any

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.side_files import VOCABULARY_FILES
from evomerge.checkpoints.views import read_companion


def has_tokenizer(model: Checkpoint) -> bool:
    return bool(model.folder and model.companions().keys() & VOCABULARY_FILES)


def read_vocabulary(model: Checkpoint) -> dict[int, str]:
    """Empty if it has no tokenizer. Like Transformers, this prefers `tokenizer.json`."""
    files = model.companions() if model.folder else {}
    if "tokenizer.json" in files:
        tokenizer = read_companion(files, "tokenizer.json")
        vocabulary = tokenizer.get("model", {}).get("vocab", {})
        # A unigram model lists (token, score) pairs in the order of the rows.
        rows = dict(vocabulary) if isinstance(vocabulary, dict) else {p[0]: i for i, p in enumerate(vocabulary)}
        rows |= {token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())}
    else:
        plain, added, settings = (
            read_companion(files, name) for name in ("vocab.json", "added_tokens.json", "tokenizer_config.json")
        )
        rows = {**own_language(plain, settings), **added}
    spellings = model.family.token_spellings
    return {row: spellings.get(token, token) for token, row in rows.items() if isinstance(row, int)}


def own_language(vocabulary: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A multilingual CTC tokenizer keeps a vocabulary for each language in one `vocab.json`."""
    nested = vocabulary.get(settings.get("target_lang", ""))
    return nested if isinstance(nested, dict) else vocabulary
