"""One name for each tensor, however the toolkit that saved it spells it."""

import re
from collections.abc import Collection

from evomerge.checkpoints.formats.openai_whisper import transformers_names

_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")

# Each pair is renamed only if both are there. Elsewhere than under `LayerNorm`, a `gamma` may be a layer scale.
# The two factors of a weight norm get their older names, which every version of PyTorch loads.
_PAIRS = (
    {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"},
    {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"},
)


def unwrapped(names: Collection[str]) -> dict[str, str]:
    """Each name without what `torch.compile` and `DistributedDataParallel` have added to it."""
    new = {name: _COMPILED.sub("", name) for name in names}
    while new and all(name.startswith("module.") for name in new.values()):
        new = {old: name.removeprefix("module.") for old, name in new.items()}
    return _unless_ambiguous(new)


def standard(names: Collection[str]) -> dict[str, str]:
    """The standard spelling of each unwrapped name."""
    new = transformers_names(names) or {name: name for name in names}
    for pair in _PAIRS:
        first = next(iter(pair))
        for stem in [name.removesuffix(first) for name in names if f".{name}".endswith(f".{first}")]:
            if all(stem + end in new for end in pair):
                new |= {stem + old: stem + end for old, end in pair.items()}
    return _unless_ambiguous(new)


def as_parametrized(name: str) -> str:
    """The factor of a weight norm, as a model of today's PyTorch has it."""
    stem, _, last = name.rpartition(".")
    return next((f"{stem}.{own}" for own, usual in _PAIRS[0].items() if usual == last), name)


def _unless_ambiguous(new: dict[str, str]) -> dict[str, str]:
    return new if len(set(new.values())) == len(new) else {name: name for name in new}
