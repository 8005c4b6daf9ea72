"""What can be known of the rows of a CTC head that has no vocabulary beside it."""

from pathlib import Path

import torch
from torch.nn.functional import normalize

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.ctc import has_head
from evomerge.checkpoints.family import Companions
from evomerge.checkpoints.side_files import TOKENIZER_FILES, find_side_files, run_folder
from evomerge.checkpoints.tokenizer_files import with_tokenizer_of
from evomerge.checkpoints.views import View
from evomerge.checkpoints.vocabulary import has_tokenizer

_HEAD = "lm_head.weight"
_ALIKE = 0.5
"""The least mean cosine between the rows of a head and those that it was tuned from. Random rows have about 0."""

_NEAR = 0.05
"""Unused tokens, such as `<s>` and `</s>`, end with nearly equal rows, and either may be the nearest."""


def with_own_vocabulary(base: Checkpoint, adapter: Path) -> Companions:
    """An adapter's companion files: the base's, but for a CTC vocabulary that was saved with the adapter."""
    own = find_side_files(adapter, TOKENIZER_FILES) if has_head(base) else {}
    return with_tokenizer_of(base.companions(), own) if "vocab.json" in own else base.companions()


def of_one_run(model: Checkpoint, other: Checkpoint) -> bool:
    """Whether one training run saved both, and so they lack one and the same vocabulary."""
    if not (model.folder and other.folder) or has_tokenizer(model) or has_tokenizer(other):
        return False
    ours, theirs = (run_folder(folder) or folder for folder in (model.folder, other.folder))
    return ours == theirs and (model.folder == other.folder or keeps_rows_of(model, other))


def keeps_rows_of(model: Checkpoint, base: Checkpoint) -> bool:
    """Whether its head was tuned from the base's, in the same order: it has the same blank, and no row has moved."""
    if model is base:
        return True
    blanks = {one.config.get("pad_token_id") for one in (model, base)} - {None}
    if len(blanks) > 1 or not all(_HEAD in one.tensors for one in (model, base)):
        return False
    if model.info(_HEAD).shape != base.info(_HEAD).shape:
        return False
    cosines = _directions(model) @ _directions(base).T
    own = cosines.diagonal()
    return bool(own.mean() > _ALIKE and torch.all(own >= cosines.amax(dim=1) - _NEAR))


def with_vocabulary_of(model: Checkpoint, base: Checkpoint) -> Checkpoint:
    return View(model, companions=with_tokenizer_of(model.companions(), base.companions()))


def _directions(model: Checkpoint) -> torch.Tensor:
    """What all rows share tells no letter from another."""
    rows = model.read(_HEAD).double()
    return normalize(rows - rows.mean(dim=0), dim=1)
