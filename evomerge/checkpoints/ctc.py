"""Hugging Face's wav2vec2 and its kin: which have a CTC head, what it spells, and MMS's adapter for each language."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint, TensorInfo
from evomerge.checkpoints.layout import is_ctc_head
from evomerge.checkpoints.sources import Source
from evomerge.checkpoints.stored import StoredCheckpoint
from evomerge.checkpoints.views import Companions, View, as_companion, read_companion
from evomerge.checkpoints.vocabulary import read_vocabulary

_MODEL_TYPES = (
    *("wav2vec2", "wav2vec2-bert", "wav2vec2-conformer", "hubert", "wavlm"),
    *("data2vec-audio", "sew", "sew-d", "unispeech", "unispeech-sat"),
)
_NO_LETTER = re.compile(r"<.+>|\[.+\]|[| ]")
"""The blank, the word delimiter and their like, which tokenizers spell in several ways."""

_ADAPTER = "adapter.{}.safetensors"
_PROCESSOR_SETTINGS = ("preprocessor_config.json", "processor_config.json", "tokenizer_config.json")


def is_speech_encoder(model: Checkpoint) -> bool:
    """With or without a head."""
    return model.config.get("model_type") in _MODEL_TYPES


def has_head(model: Checkpoint) -> bool:
    return is_speech_encoder(model) and any("CTC" in name for name in model.config.get("architectures") or ["CTC"])


def is_headless(model: Checkpoint) -> bool:
    """As a pre-trained model is, even if a vocabulary lies beside it."""
    return is_speech_encoder(model) and not has_head(model)


def head_layers(model: Checkpoint) -> tuple[bool, bool]:
    """Whether it has an adapter on top of the encoder, as w2v-BERT's fine-tunes do, and in each layer, as MMS does."""
    return bool(model.config.get("add_adapter")), bool(model.config.get("adapter_attn_dim"))


def head_tokens(model: Checkpoint) -> dict[int, str]:
    """By row. Empty if it has no head or no tokenizer."""
    return read_vocabulary(model) if has_head(model) else {}


def alphabet(model: Checkpoint) -> set[str]:
    return {token for token in head_tokens(model).values() if not _NO_LETTER.fullmatch(token)}


def same_rows(model: Checkpoint, reference: Checkpoint) -> bool:
    """Whether their heads' rows mean the same. One with no tokenizer goes by its size, until a merge tests it."""
    ours, theirs = head_tokens(model), head_tokens(reference)
    sizes = {one.config.get("vocab_size") for one in (model, reference)} - {None}
    return len(sizes) <= 1 and (ours == theirs or not (ours and theirs))


def languages(files: Companions) -> tuple[str | None, dict[str, dict[str, int]]]:
    """The language that an MMS model's weights are for, and the vocabulary of each that it knows."""
    nested = {key: rows for key, rows in read_companion(files, "vocab.json").items() if isinstance(rows, dict)}
    return (read_companion(files, "tokenizer_config.json").get("target_lang") if nested else None), nested


def find_adapter(model: Checkpoint, language: str) -> Checkpoint | None:
    """The adapter layers and head for one of its `languages`. That of a hub model is downloaded."""
    name = _ADAPTER.format(language)
    if not head_layers(model)[1] or Path(name).name != name:
        return None
    if isinstance(model, StoredCheckpoint):
        file: Path | bytes | None = model.source.fetch(name)
    else:
        file = model.folder / name if model.folder and (model.folder / name).is_file() else model.companions().get(name)
    return StoredCheckpoint(Source(str(file), file)) if isinstance(file, Path) else None


def shipped_with(model: Checkpoint, files: Companions) -> Companions:
    """The companion files of a merge, given those of its reference."""
    shipped = dict(files)
    for name in _PROCESSOR_SETTINGS:
        # The language model is not carried over, and a processor that expects one would not load.
        if (settings := read_companion(files, name)).get("processor_class") == "Wav2Vec2ProcessorWithLM":
            shipped[name] = as_companion(settings | {"processor_class": "Wav2Vec2Processor"})
    if head_layers(model)[1] and model.folder:
        shipped |= {file.name: file for file in sorted(model.folder.glob(_ADAPTER.format("*")))}
        if own := languages(files)[0]:
            # `from_pretrained(target_lang=...)` puts this file over the weights, so it must hold the merged ones.
            head = {name: model.read(name).cpu().contiguous() for name in model.tensors if is_ctc_head(name)}
            shipped[_ADAPTER.format(own)] = save(head, {"format": "pt"})
    return shipped


class Reheaded(View):
    """A model's encoder under another head. `speller` has that head's vocabulary, and the tensors' full names."""

    def __init__(self, encoder: Checkpoint, head: Checkpoint, speller: Checkpoint) -> None:
        super().__init__(encoder)
        self.folder, self._head, self._speller = speller.folder, head, speller
        keys = ("architectures", "vocab_size", "pad_token_id")
        self._config = {**encoder.config, **{key: speller.config[key] for key in keys if key in speller.config}}

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        return {name: model.info(own) for name, (model, own) in sorted(self._parts.items())}

    def companions(self) -> Companions:
        return self._speller.companions()

    def read(self, name: str) -> Tensor:
        model, own = self._parts[name]
        return model.read(own)

    def identity(self, name: str) -> str:
        model, own = self._parts[name]
        return model.identity(own)

    @cached_property
    def _parts(self) -> dict[str, tuple[Checkpoint, str]]:
        # A model that was saved without any head, as HuBERT and WavLM are published, has no prefix such as `hubert.`.
        ours, theirs = (_prefix(model) for model in (self._origin, self._speller))
        own = {theirs + name.removeprefix(ours): name for name in self._origin.tensors if name.startswith(ours)}
        parts = {name: (self._origin, old) for name, old in own.items() if not is_ctc_head(name)}
        return parts | {name: (self._head, name) for name in self._head.tensors if is_ctc_head(name)}


def _prefix(model: Checkpoint) -> str:
    return next((name.partition("encoder.layers.")[0] for name in model.tensors if "encoder.layers." in name), "")
