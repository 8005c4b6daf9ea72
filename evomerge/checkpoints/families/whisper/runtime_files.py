"""The files that faster-whisper and whisper.cpp's converter read in a Whisper's folder.

Transformers 5 saves no `preprocessor_config.json`, `vocab.json` or `added_tokens.json`, and the default tokenizer of
Transformers 4 no `tokenizer.json`.
"""

from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from evomerge.checkpoints.family import Companions
from evomerge.checkpoints.views import as_companion, read_companion
from evomerge.errors import InputError
from evomerge.files import read_text

_START, _NO_TIMESTAMPS, _END = "<|startoftranscript|>", "<|notimestamps|>", "<|endoftext|>"


def with_runtime_files(companions: Companions) -> Companions:
    """Each is made, if it is missing, from the files that say the same in another way."""
    files = dict(companions)
    if extractor := read_companion(files, "processor_config.json").get("feature_extractor"):
        files.setdefault("preprocessor_config.json", as_companion(extractor))
    if "tokenizer.json" not in files and {"vocab.json", "merges.txt"} <= files.keys():
        files["tokenizer.json"] = _tokenizer(files).to_str().encode()
    if "tokenizer.json" in files and not {"vocab.json", "added_tokens.json", "merges.txt"} <= files.keys():
        files = {**_older_files(files), **files}
    return files


def _older_files(files: Companions) -> dict[str, bytes]:
    """`tokenizer.json`, as the three files that it has replaced."""
    tokenizer = read_companion(files, "tokenizer.json")
    vocabulary, merges = (tokenizer.get("model", {}).get(key) for key in ("vocab", "merges"))
    if not (isinstance(vocabulary, dict) and isinstance(merges, list)):
        return {}
    added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())}
    rules = [rule if isinstance(rule, str) else " ".join(rule) for rule in merges]
    return {
        "vocab.json": as_companion(vocabulary),
        "added_tokens.json": as_companion({token: row for token, row in added.items() if token not in vocabulary}),
        "merges.txt": "\n".join(["#version: 0.2", *rules, ""]).encode(),
    }


def _tokenizer(files: Companions) -> Tokenizer:
    rules = files["merges.txt"]
    lines = (read_text(rules) if isinstance(rules, Path) else rules.decode()).splitlines()
    merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    try:
        tokenizer = Tokenizer(models.BPE(read_companion(files, "vocab.json"), merges))
    except Exception:  # The library raises no narrower kind.
        raise InputError(
            "the reference model's merges.txt does not fit its vocab.json. Copy in those of its base model."
        ) from None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()

    added = read_companion(files, "added_tokens.json")
    listed = read_companion(files, "special_tokens_map.json").get("additional_special_tokens", ())
    described = read_companion(files, "tokenizer_config.json").get("added_tokens_decoder", {}).values()
    special = {_END, *(token if isinstance(token, str) else token["content"] for token in listed)}
    special |= {token["content"] for token in described if token.get("special")}
    in_order = dict.fromkeys([_END, *sorted(added, key=added.__getitem__)])
    tokenizer.add_tokens([AddedToken(t, special=t in special, normalized=t not in special) for t in in_order])
    frame = [(token, tokenizer.token_to_id(token)) for token in (_START, _NO_TIMESTAMPS, _END)]
    if all(row is not None for _, row in frame):
        tokenizer.post_processor = processors.TemplateProcessing(
            f"{_START} {_NO_TIMESTAMPS} $A {_END}", special_tokens=frame
        )
    return tokenizer
