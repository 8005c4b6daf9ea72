"""The last layer of a CTC model with the tokenizer that reads it, for each language that the model has one."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from cachetools import LRUCache
from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.ctc import Reheaded, has_head
from evomerge.checkpoints.families.wav2vec2 import find_adapter, has_language_adapters, languages
from evomerge.checkpoints.family import Companions
from evomerge.checkpoints.views import as_companion, read_companion
from evomerge.errors import InputError, suggest
from evomerge.files import hash_values
from evomerge.speech.language_codes import own_code

from ..pytorch.expected_errors import ErrorCounter

_TOKENIZER_FILES = ("vocab.json", "added_tokens.json", "special_tokens_map.json", "tokenizer_config.json")
_WEIGHTS = ("lm_head.weight", "lm_head.bias")
_KEPT = 32
_MOST_LISTED = 20


@dataclass(frozen=True)
class Head:
    """The last layer of a CTC model for one language, with its tokenizer."""

    model: Checkpoint
    """The whole model, in this head's language."""

    weights: list[Tensor]
    tokenizer: Any
    counter: ErrorCounter

    def spell(self, states: Tensor) -> str:
        return self.tokenizer.decode(self._logits(states).argmax(dim=1).tolist())

    def expected_errors(self, states: Tensor, reference: str) -> float:
        tokens = self.counter.tokens_of(reference, partial(self.tokenizer.encode, add_special_tokens=False))
        logits = self._logits(states)
        return self.counter.ctc(logits, [one for one in tokens if one < logits.shape[1]], self.tokenizer.pad_token_id)

    def _logits(self, states: Tensor) -> Tensor:
        return torch.nn.functional.linear(states.float(), *self.weights)


class Heads:
    """The heads of the loaded candidate, read with its own tokenizer if it has one, and else with the reference's."""

    def __init__(self, reference: Checkpoint, device: str) -> None:
        self._reference, self._device = reference, device
        if not has_head(reference):
            raise InputError(
                f"{reference.label} has no CTC head, so it cannot transcribe. Name a model that is fine-tuned for that."
            )
        if "vocab.json" not in (files := reference.companions()):
            raise InputError(
                f"{reference.label} has no vocab.json to say which letter each output stands for. "
                "Copy in the tokenizer that it was trained with, or name a model that has it as the reference."
            )
        self._files = _tokenizer_files(files)
        self._own, self._vocabularies = languages(files)
        _open_tokenizer(reference.label, self._files, None)
        self._adapters: dict[str, Checkpoint] = {}
        self._kept: LRUCache[str, Any] = LRUCache(_KEPT)
        self.fingerprint = hash_values({name: read_companion(self._files, name) for name in self._files})

    def code(self, written: str | None) -> str | None:
        """The model's own for a language. One with a single vocabulary is not asked for a language, so it takes any."""
        if written is None or not self._switches:
            return None
        label, known = self._reference.label, self._vocabularies
        language = own_code(written, known)
        if language is None:
            listed = suggest(written, known)
            remedy = listed if len(known) <= _MOST_LISTED or listed.endswith("?") else "Its vocab.json lists them."
            raise InputError(
                f"{label} has no language '{written}', or several that it may mean. Give the code that it has, such "
                f"as `fra`, as the domain's `language` or with --language. {remedy}"
            )
        if language in (self._own, *self._adapters):
            return language
        if not (adapter := find_adapter(self._reference, language)):
            raise InputError(
                f"{label} has its weights for '{self._own}', and no adapter.{language}.safetensors. "
                "Copy that file in from the model that it was tuned from."
            )
        self._adapters[language] = adapter
        return language

    def take(self, candidate: Checkpoint) -> None:
        self._candidate, self._heads = candidate, dict[str | None, Head]()
        files = candidate.companions()
        self._candidate_files = _tokenizer_files(files) if "vocab.json" in files else self._files
        self._candidate_language = languages(self._candidate_files)[0]

    def of(self, language: str | None) -> Head:
        """The candidate's own, or for another language of an MMS model, its adapter's or else the reference's."""
        if not self._switches or language == self._candidate_language:
            language = None
        if language not in self._heads:
            model, files = self._candidate, self._candidate_files
            if language:
                self.code(language)
                if not (language in languages(files)[1] and (adapter := find_adapter(model, language))):
                    adapter, files = self._adapters.get(language, self._reference), self._files
                model = Reheaded(model, adapter, self._reference)
            self._heads[language] = Head(
                model, self._weights(model, files, language), *self._tokenizer(files, language)
            )
        return self._heads[language]

    @property
    def _switches(self) -> bool:
        return len(self._vocabularies) > 1 and has_language_adapters(self._reference)

    def _weights(self, model: Checkpoint, files: Companions, language: str | None) -> list[Tensor]:
        if not all(name in model.tensors for name in _WEIGHTS):
            raise InputError(f"{model.label} has no CTC head, so it cannot transcribe. Name a fine-tuned model.")
        (rows, width), config = model.info(_WEIGHTS[0]).shape, self._reference.config
        is_borrowed = files is self._files and not language
        if width != self._reference.info(_WEIGHTS[0]).shape[1] or (is_borrowed and rows != config["vocab_size"]):
            raise InputError(
                f"{_WEIGHTS[0]} of {model.label} is {(rows, width)}, which does not fit {self._reference.label}. "
                "Copy in the config.json and the tokenizer that it was trained with."
            )
        if (key := hash_values(*map(model.identity, _WEIGHTS))) not in self._kept:
            self._kept[key] = [model.read(name).to(self._device, torch.float32, copy=True) for name in _WEIGHTS]
        return self._kept[key]

    def _tokenizer(self, files: Companions, language: str | None) -> tuple[Any, ErrorCounter]:
        if (key := hash_values(language, {name: str(content) for name, content in files.items()})) not in self._kept:
            tokenizer = _open_tokenizer(self._candidate.label, files, language)
            self._kept[key] = tokenizer, ErrorCounter(lambda token: tokenizer.decode([token], skip_special_tokens=True))
        return self._kept[key]


def _tokenizer_files(files: Companions) -> dict[str, bytes]:
    return {name: as_companion(read_companion(files, name)) for name in _TOKENIZER_FILES if name in files}


def _open_tokenizer(label: str, files: Companions, language: str | None) -> Any:
    """From their content, since the files of a merge may lie in no folder yet."""
    own, vocabularies = languages(files)
    if vocabularies and own not in vocabularies:
        raise InputError(
            f"{label}: vocab.json has a vocabulary for each language, but tokenizer_config.json does not say which "
            "the weights are for. Set `target_lang` there."
        )
    is_phonetic = "Phoneme" in str(read_companion(files, "tokenizer_config.json").get("tokenizer_class"))
    with tempfile.TemporaryDirectory(prefix="evomerge") as scratch:
        for name in files:
            (Path(scratch) / name).write_bytes(as_companion(read_companion(files, name)))
        try:
            if is_phonetic:
                return transformers.Wav2Vec2PhonemeCTCTokenizer.from_pretrained(scratch, do_phonemize=False)
            tokenizer = transformers.Wav2Vec2CTCTokenizer.from_pretrained(scratch)
        except (OSError, ValueError, TypeError, KeyError):
            raise InputError(f"{label} has an incomplete or damaged tokenizer. Copy it in again.") from None
    if language:
        tokenizer.set_target_lang(language)
    return tokenizer
