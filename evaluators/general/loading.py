"""Building a model of Transformers' auto classes from its small files, and finding its tensors in a checkpoint."""

import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.initialization import no_init_weights

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.spellings import standard
from evomerge.checkpoints.stored import StoredCheckpoint
from evomerge.errors import InputError
from evomerge.files import hash_file, hash_values

from ..pytorch.configs import architecture_of, gathered, quietly, trying_config
from .aligners import Ctc, Transducer
from .architecture import Architecture
from .decoders import EncoderDecoder, SpeechLlm

_ALIGNERS: dict[str, type[Architecture]] = {
    "AutoModelForCTC": Ctc,
    "AutoModelForRNNT": Transducer,
    "AutoModelForTDT": Transducer,
}
_AUTO_CLASSES = (*_ALIGNERS, "AutoModelForSpeechSeq2Seq", "AutoModelForMultimodalLM")
_EXTRA = "Install it. In evomerge's folder, `pip install '.[voxtral]'` and `'.[granite]'` do so for those families."
_FEWEST_TOKENS = 8
"""Without its files, Transformers makes a tokenizer that has only the special tokens."""


def native_class(model: Checkpoint) -> str | None:
    """The auto class under which the installed Transformers has a model of this type that hears audio."""
    kind = model.config.get("model_type")
    if not kind or kind not in transformers.CONFIG_MAPPING:
        return None
    for name in _AUTO_CLASSES:
        mapping = getattr(getattr(transformers, name, None), "_model_mapping", {})
        if (found := mapping.get(transformers.CONFIG_MAPPING[kind], None)) is None:
            continue
        if name != _AUTO_CLASSES[-1] or "audio" in found.input_modalities:
            return name
    return None


def own_class(model: Checkpoint) -> str | None:
    """The auto class for which the model's repository has code of its own."""
    named = model.config.get("auto_map")
    return next((name for name in _AUTO_CLASSES if isinstance(named, dict) and name in named), None)


class Blueprint:
    """All that is needed to make a model and its processor in any process."""

    def __init__(self, reference: Checkpoint, trusts_code: bool) -> None:
        self.label = reference.label
        self._trusts_code = trusts_code
        self._architecture = architecture_of(reference)
        self._files = {**reference.companions(), **(_code_of(reference) if trusts_code else {})}
        found = (trusts_code and own_class(reference)) or native_class(reference)
        if not found and own_class(reference):
            raise InputError(
                f"{self.label} needs the Python code in its repository. If you trust that, allow it with "
                "`evaluator: {trust_remote_code: true}`, or `init --trust-remote-code`."
            )
        if not found:
            raise InputError(f"{self.label} is not a model that Transformers can transcribe with. Name one.")
        self.auto_class = found
        with trying_config(reference):
            self.empty_model = self.build(torch.float32)
        """Without values. It is not pickled."""

        config = self.empty_model.config
        self.kind = _ALIGNERS.get(found, EncoderDecoder if config.is_encoder_decoder else SpeechLlm)
        self.instruction = reference.family.instruction if self.kind is SpeechLlm else None
        self.audio_token: int = getattr(config, "audio_token_id", -1)
        optional = getattr(self.empty_model, "_keys_to_ignore_on_load_missing", None) or ()
        self._optional = re.compile("|".join([*sorted(optional), "num_batches_tracked$", "masked_spec_embed$"]))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "empty_model"}

    @property
    def digest(self) -> str:
        files = {
            name: hash_file(one) if isinstance(one, Path) else one.hex() for name, one in sorted(self._files.items())
        }
        return hash_values(self._architecture, files, self.auto_class)

    def build(self, dtype: torch.dtype) -> Any:
        """Its weights are not set."""
        with gathered(self._architecture, self._files) as folder, quietly():
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=self._trusts_code)
            with no_init_weights():
                auto_class = getattr(transformers, self.auto_class)
                model = auto_class.from_config(config, dtype=dtype, trust_remote_code=self._trusts_code)
            model.tie_weights()
            if "generation_config.json" in self._files:
                model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        return model

    def processor(self) -> Any:
        with gathered(self._architecture, self._files) as folder, quietly():
            try:
                processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=self._trusts_code)
            except ImportError as error:
                raise InputError(f"the processor of {self.label} lacks a package ({brief(error)}). {_EXTRA}") from None
            except Exception as error:  # Files can make it raise nearly anything.
                raise self.unusable_processor(brief(error)) from None
        if not isinstance(processor, transformers.ProcessorMixin) or len(processor.tokenizer) < _FEWEST_TOKENS:
            raise self.unusable_processor("its tokenizer or its feature extractor is missing")
        return processor

    def unusable_processor(self, cause: str) -> InputError:
        remedy = "Copy in the tokenizer, feature extractor and chat template of the model that it was tuned from, or "
        remedy += "name that model as the reference."
        if "tekken.json" in self._files and not find_spec("mistral_common"):
            remedy = f"It needs mistral-common. {_EXTRA}"
        return InputError(f"{self.label} has no usable processor ({cause}). {remedy}")

    def is_optional(self, name: str) -> bool:
        """Whether a checkpoint may lack this tensor, which has no say in a transcript or is made with the model."""
        return bool(self._optional.search(name))


def checkpoint_names(model: nn.Module, names: Sequence[str]) -> Mapping[str, str]:
    """For each of the model's tensors, which of these names Transformers would load into it, or else its own."""
    found = standard(state := model.state_dict())
    steps = get_model_conversion_mapping(model)
    renamings, converters = (
        [one for one in steps if isinstance(one, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    for name in set(names) - set(found.values()):
        own, converter = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if converter:
            raise InputError(
                f"Transformers splits or joins tensors such as {name} when it loads them, so they cannot be swapped "
                "in. Save the models with `save_original_format=False`, or decode them with `evaluator.command`."
            )
        if own in state:
            found[own] = name
    return found


def _code_of(reference: Checkpoint) -> dict[str, Path]:
    if isinstance(reference, StoredCheckpoint):
        reference.source.matching("*.py", fetch=True)
    return {file.name: file for file in sorted(reference.folder.glob("*.py"))} if reference.folder else {}


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
