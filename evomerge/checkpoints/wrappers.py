"""What training frameworks add to tensors' names, and how a model's own names are found under it.

Any attribute of a Lightning module can hold the model, so a prefix shows only against a config or another model.
"""

import re
from collections import Counter
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any

from evomerge.checkpoints.family import family_of
from evomerge.checkpoints.spellings import standard, unwrapped

_WRAPPERS = {
    "module",  # DistributedDataParallel, DeepSpeed and `AveragedModel`.
    "_orig_mod",  # `torch.compile`.
    *("_fsdp_wrapped_module", "_fpw_module", "_orig_module"),  # FSDP, in PyTorch, FairScale and XLA.
    "_checkpoint_wrapped_module",  # Activation checkpointing.
    *("_forward_module", "_original_module"),  # Lightning.
    "base_layer",  # PEFT, in a model that was saved without its factors once they were merged.
}
_INSIDE_A_MODEL = re.compile(r"encoders?|decoders?|layers?|blocks?|\d+")


def without_wrappers(name: str, but: Container[str] = ()) -> str:
    *modules, last = name.split(".")
    return ".".join([*(part for part in modules if part not in _WRAPPERS or part in but), last])


def as_transformers_loads(names: Collection[str], config: Mapping[str, Any]) -> dict[str, str]:
    """Each name of a model folder without its wrappers, under which Transformers would find no weights."""
    new = {name: without_wrappers(name) for name in names}
    has_own_code = "auto_map" in config or "model_type" not in config  # It may use any names.
    if has_own_code or len(set(new.values())) < len(new):
        return unwrapped(names)
    # Transformers keeps a model's body under one of these, with at most a head beside it.
    bodies = {"model", str(config.get("model_type")).replace("-", "_")}
    heads = family_of(config["model_type"]).output_layers
    for prefix in reversed(_prefixes(new.values())):
        is_described = any(part in config or f"{part}_config" in config for part in prefix.split("."))
        if is_described or not all(name.startswith(prefix) for name in new.values()):
            continue
        tops = {name.removeprefix(prefix).partition(".")[0] for name in new.values()}
        if len(tops.difference(heads)) == 1 and tops & bodies:
            return {old: name.removeprefix(prefix) for old, name in new.items()}
    return new


def named_like(names: Collection[str], models: Sequence[Collection[str]]) -> dict[str, str]:
    """Each name as one of `models` has it, if most of them differ from that model's in their wrappers alone."""
    best = {name: name for name in names}
    most = max((sum(name in model for name in names) for model in models), default=len(names))
    if most == len(names):
        return best
    bare = {name: without_wrappers(name) for name in names}
    for model in models:
        theirs = {without_wrappers(name): name for name in model}
        for old in _prefixes(bare.values()):
            # OpenAI's format is known by its names only once they have lost the prefix.
            inner = standard(dict.fromkeys(key.removeprefix(old) for key in bare.values() if key.startswith(old)))
            for new in _prefixes(theirs):
                keys = (new + inner[key.removeprefix(old)] if key.startswith(old) else key for key in bare.values())
                renamed = {name: theirs.get(key, key) for name, key in zip(bare, keys, strict=True)}
                shared = sum(name in model for name in renamed.values())
                is_most = 2 * shared > min(len(names), len(model))
                if shared > most and is_most and len(set(renamed.values())) == len(names):
                    best, most = renamed, shared
    return best


def _prefixes(names: Collection[str]) -> list[str]:
    """Those that most of the names have and that may be a wrapper's, from none to the longest."""
    counts: Counter[str] = Counter()
    for name in names:
        prefix = ""
        for part in name.split(".")[:-2]:
            if _INSIDE_A_MODEL.fullmatch(part):
                break
            prefix += f"{part}."
            counts[prefix] += 1
    return ["", *sorted((prefix for prefix, count in counts.items() if 2 * count > len(names)), key=len)]
