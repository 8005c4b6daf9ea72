"""The keys of an adapter's tensors, as PEFT's `save_pretrained` writes them and as a trainer's `state_dict` does."""

import re
from collections.abc import Collection
from pathlib import Path

from evomerge.checkpoints.spellings import standard
from evomerge.checkpoints.wrappers import without_wrappers
from evomerge.errors import InputError

KEY_PREFIX = "base_model.model."

_FACTOR = re.compile(r"\.lora_([AB]\.\w[\w.-]*|E(\.[\w-]+)?|embedding_[AB](\.[\w-]+)?)$")
_HOLDERS = r"lora_(?:embedding_)?[ABE]|lora_magnitude_vector|ranknum|trainable_tokens_delta"
_ADAPTER_NAME = re.compile(rf"\.(?:{_HOLDERS})\.(?!(?:weight|bias)$)([^.]+)")


def is_factor(key: str) -> bool:
    """Whether it is one of those that PEFT multiplies into a delta."""
    return bool(_FACTOR.search(key))


def as_peft_saves(keys: Collection[str], base_names: Collection[str], path: Path) -> dict[str, str]:
    """Each key without what a trainer wrapped the model in, and without the adapter's name."""
    names = sorted({found[1] for key in keys if (found := _ADAPTER_NAME.search(key))})
    if len(names) > 1:
        raise InputError(
            f"{path} holds several adapters ({', '.join(names)}). Save one alone, with PEFT's `save_pretrained`."
        )
    # A part such as `module` is the model's own if the base has it too. PEFT saves `base_layer` as it is.
    own_parts = {part for name in base_names for part in name.split(".")} | {"base_layer"}
    new = {key: without_wrappers(key, but=own_parts) for key in keys}
    if names:
        new = {old: _unnamed(key, names[0]) for old, key in new.items()}
    if any(KEY_PREFIX in key for key in new.values()):
        new = {old: "".join(key.rpartition(KEY_PREFIX)[1:]) for old, key in new.items()}
    else:  # Transformers' `add_adapter` puts the factors into the model itself.
        new = {old: KEY_PREFIX + key for old, key in new.items()}
    if len(set(new.values())) < len(new):
        return {key: key for key in keys}
    spelled = standard(dict.fromkeys(new.values()))
    return {old: spelled[key] for old, key in new.items()}


def _unnamed(key: str, adapter: str) -> str:
    key = re.sub(rf"\.({_HOLDERS}|modules_to_save)\.{re.escape(adapter)}(?![^.])", r".\1", key)
    return key.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")
