"""Whether models can be merged, judged from small files and tensor headers."""

import re
from collections.abc import Sequence

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.vocabulary import read_vocabulary
from evomerge.errors import InputError

_ARCHITECTURE = (
    "model_type",
    "d_model",
    "hidden_size",
    "encoder_layers",
    "decoder_layers",
    "encoder_attention_heads",
    "decoder_attention_heads",
    "num_attention_heads",
    "encoder_ffn_dim",
    "decoder_ffn_dim",
    "num_mel_bins",
    "vocab_size",
    "max_source_positions",
    "max_target_positions",
    "activation_function",
    "scale_embedding",
)
_REMEDY = "Only fine-tunes of one model can be merged: remove it, or correct the base."

# Some releases of Whisper's tokenizer list the timestamps, and others leave them implied.
_TIMESTAMP = re.compile(r"<\|\d+\.\d\d\|>")


class ModelCompatibilityAnalyzer:
    """Refuses models that do not fit a reference, and remembers those that do."""

    def __init__(self) -> None:
        self._accepted: set[tuple[Checkpoint, Checkpoint]] = set()

    def check(self, reference: Checkpoint, models: Sequence[Checkpoint]) -> None:
        new = [model for model in models if model is not reference and (reference, model) not in self._accepted]
        # Every model passes one stage before any enters the next, since the last one downloads weights.
        for stage in (_check_config, _check_vocabulary, _check_tensors):
            for model in new:
                stage(reference, model)
        self._accepted.update((reference, model) for model in new)


def _check_config(reference: Checkpoint, model: Checkpoint) -> None:
    for key in _ARCHITECTURE:
        if key in reference.config and key in model.config and reference.config[key] != model.config[key]:
            raise InputError(
                f"{model.label} has {key} {model.config[key]}, but {reference.label} has {reference.config[key]}. "
                f"{_REMEDY}"
            )


def _check_vocabulary(reference: Checkpoint, model: Checkpoint) -> None:
    if not (reference.folder and model.folder) or reference.folder == model.folder:
        return
    ours, theirs = read_vocabulary(reference.folder), read_vocabulary(model.folder)
    if not (ours and theirs):
        return
    for row, token in sorted(theirs.items()):
        if ours.get(row) != token and (row in ours or not _TIMESTAMP.fullmatch(token)):
            raise InputError(
                f"{model.label} has another vocabulary: token {row} is {token!r}, but in {reference.label} it is "
                f"{repr(ours[row]) if row in ours else 'unused'}. Only models with the same tokens can be merged."
            )


def _check_tensors(reference: Checkpoint, model: Checkpoint) -> None:
    for holder, other in ((reference, model), (model, reference)):
        for name in holder.tensors:
            if name not in other.tensors and name not in other.ties:
                twin = next((n for n in other.tensors if n.endswith(f".{name}") or name.endswith(f".{n}")), None)
                remedy = f"It calls that tensor {twin}: save both with the same names." if twin else _REMEDY
                raise InputError(f"{holder.label} has the tensor {name}, but {other.label} does not. {remedy}")
            shape, expected = model.info(name).shape, reference.info(name).shape
            if shape != expected:
                raise InputError(f"{name} is {shape} in {model.label}, but {expected} in {reference.label}. {_REMEDY}")
            if model.info(name).dtype.is_floating_point != reference.info(name).dtype.is_floating_point:
                raise InputError(
                    f"{name} is {model.info(name).dtype} in {model.label}, but {reference.info(name).dtype} in "
                    f"{reference.label}. Use checkpoints that are not quantised."
                )
