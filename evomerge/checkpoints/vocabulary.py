"""Which token each row of a model's embedding stands for."""

from pathlib import Path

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
        files = [folder / name for name in ("vocab.json", "added_tokens.json")]
        rows = {token: row for file in files if file.is_file() for token, row in read_json(file).items()}
    return {row: _SPELLINGS.get(token, token) for token, row in rows.items() if isinstance(row, int)}
