"""Making a model's tokenizer files and configs match a new vocabulary."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evomerge.checkpoints.family import Companions
from evomerge.checkpoints.side_files import TOKENIZER_FILES
from evomerge.checkpoints.views import as_companion, read_companion
from evomerge.checkpoints.vocabulary import own_language

_PLAIN = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": False}


def with_tokenizer_of(companions: Companions, host: Companions) -> dict[str, Any]:
    kept = {name: file for name, file in companions.items() if name not in TOKENIZER_FILES}
    return kept | {name: file for name, file in host.items() if name in TOKENIZER_FILES}


def with_tokens(companions: Companions, tokens: Mapping[int, str], owners: Sequence[Companions]) -> dict[str, Any]:
    """With `tokens` added. One that a tokenizer among `owners` had added keeps its settings, such as being special."""
    files = {name: read_companion(companions, f"{name}.json") for name in ("tokenizer", "tokenizer_config", "vocab")}
    files["added_tokens"] = read_companion(companions, "added_tokens.json")
    if not files["tokenizer"] and "merges.txt" not in companions:
        # A CTC tokenizer has no rules, only its list. Added tokens would be decoded as words of their own.
        own_language(files["vocab"], files["tokenizer_config"]).update({token: row for row, token in tokens.items()})
        return {**companions, "vocab.json": as_companion(files["vocab"])}

    settings = {}
    for owner in reversed(owners):
        listed = read_companion(owner, "tokenizer_config.json").get("added_tokens_decoder", {}).values()
        for entry in (*listed, *read_companion(owner, "tokenizer.json").get("added_tokens", ())):
            settings[entry["content"]] = {key: entry.get(key, default) for key, default in _PLAIN.items()}
    for row, token in sorted(tokens.items()):
        entry = {"content": token, **settings.get(token, _PLAIN)}
        if files["tokenizer"]:
            files["tokenizer"].setdefault("added_tokens", []).append({"id": row, **entry})
        if "added_tokens_decoder" in files["tokenizer_config"]:
            files["tokenizer_config"]["added_tokens_decoder"][str(row)] = entry
        if files["vocab"]:
            files["added_tokens"][token] = row
    del files["vocab"]
    return {**companions, **{f"{name}.json": as_companion(content) for name, content in files.items() if content}}


def with_token_ids(
    config: Mapping[str, Any], move: Callable[[int], int | None], fallback: Mapping[str, Any]
) -> dict[str, Any]:
    """A config or generation config with each token id moved. `move` gives None for a token that is gone.

    A list then loses the id, and a key that names it alone gets the value that `fallback` has.
    """
    moved = dict(config)
    for key, value in config.items():
        if key in ("lang_to_id", "task_to_id") and value:
            moved[key] = {name: row for name, old in value.items() if (row := move(old)) is not None}
        elif key == "forced_decoder_ids" and value:
            moved[key] = [[position, None if old is None else move(old)] for position, old in value]
        elif key == "bad_words_ids" and value:
            moved[key] = [rows for word in value if None not in (rows := list(map(move, word)))]
        elif key.endswith(("_token_id", "suppress_tokens")) and isinstance(value, list):
            moved[key] = [row for old in value if (row := move(old)) is not None]
        elif key.endswith("_token_id") and isinstance(value, int):
            moved[key] = fallback.get(key) if move(value) is None else move(value)
    return moved
