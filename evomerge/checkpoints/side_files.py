"""Where a model's tokenizer, feature extractor and generation config lie.

Transformers' `Trainer` saves `checkpoint-N` folders with only some of them. Training scripts leave the rest in the
run's folder, one above.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from evomerge.files import read_json

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "spm_char.model")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "vocab.txt",
)
_EXTRACTOR_FILES = ("preprocessor_config.json", "processor_config.json")
_GENERATION_FILES = ("generation_config.json",)
_PARTS = {
    VOCABULARY_FILES: (*TOKENIZER_FILES, "normalizer.json"),
    _EXTRACTOR_FILES: _EXTRACTOR_FILES,
    _GENERATION_FILES: _GENERATION_FILES,
}
"""The files that show a folder to have a part, and all the files of that part, which must come from one folder."""

_CHECKPOINT = re.compile(r"checkpoint[-_].+|last-checkpoint")


def find_side_files(folder: Path, names: Sequence[str]) -> dict[str, Path]:
    """Those among `names` that the model in this folder has."""
    homes = dict.fromkeys(names, folder)
    for signs, members in _PARTS.items():
        if not _holds(folder, signs) and (run := run_folder(folder)) and _holds(run, signs):
            homes |= dict.fromkeys(members, run)
    return {name: homes[name] / name for name in names if (homes[name] / name).is_file()}


def run_folder(folder: Path) -> Path | None:
    """The folder above a trainer's checkpoint, unless a later run has left another kind of model there."""
    if not _CHECKPOINT.fullmatch(folder.name):
        return None
    configs = [one / "config.json" for one in (folder, folder.parent)]
    if all(file.is_file() for file in configs):
        ours, theirs = map(read_json, configs)
        if any(ours.get(key) != theirs.get(key) for key in ("model_type", "vocab_size", "pad_token_id")):
            return None
    return folder.parent


def _holds(folder: Path, names: Sequence[str]) -> bool:
    return any((folder / name).is_file() for name in names)
