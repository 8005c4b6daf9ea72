"""What tensors' names say: their sub-module, their role and their layer."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache

from evomerge.errors import InputError
from evomerge.limits import LAYERS

TIED_NAMES = {
    "proj_out.weight": "model.decoder.embed_tokens.weight",
    "lm_head.weight": "model.embed_tokens.weight",
}
"""Names that some checkpoints of a model hold and others leave out, each with the tensor that it then equals."""

_WAVEFORM_FRONT_END = ("feature_extractor", "feature_projection", "masked_spec_embed")
_MODULES = {
    **dict.fromkeys(("encoder", *_WAVEFORM_FRONT_END), "encoder"),
    **dict.fromkeys(("preencoder", "postencoder", "prompt_encoder", "prompt_proj", "embed_proj"), "encoder"),  # ESPnet
    **dict.fromkeys(("decoder", "proj_out"), "decoder"),
    **dict.fromkeys(("ctc", "ctc_head"), "ctc"),
}

_CTC_HEAD = re.compile(r"^lm_head\.|^\w+\.(adapter|intermediate_ffn)\.|\.adapter_layer\.")
_TRAINING_AID = re.compile(r"masked_spec_embed$|^n_averaged$|^(quantizer\.(codevectors|weight_proj)|project_(q|hid)\.)")

# The first match wins: `self_attn_layer_norm` is a norm, and `encoder_attn` is not self-attention.
_ROLES = {
    "norm": re.compile(r"norm|(^|[._])ln([._]|$)", re.IGNORECASE),
    "cross_attention": re.compile(r"encoder_attn|cross_attn|src_attn"),
    "attention": re.compile(r"attn|attention"),
    "mlp": re.compile(r"\.fc[12]\.|mlp|feed_forward|ffn|\.(intermediate|output)\.dense\."),
    "embedding": re.compile(r"embed|proj_out|encoder\.conv[12]\.|feature_(extractor|projection)"),
}
_NUMBER = re.compile(r"\.(\d+)\.")
_LAYER_LIST = re.compile(r"(^|\.)(layers?|(res)?blocks?|blk|h|encoders|decoders)$")
_OTHER_LIST = re.compile(r"conv|embed|feature_extractor|front_?end|subsampl|adapter|(pre|post)net|head|tdnn")
_INPUT_SIDE = re.compile(
    r"embed(?!_out)|embd|conv\d|feature_|front_?end|subsampl|pre_?encode|prenet|(^|\.)(wte|wpe|shared|normalize)\."
)
BATCH_NORM_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_FIXED_BUFFERS = ("normalize.mean", "normalize.std", "logmel.melmat", "featurizer.fb", "featurizer.window", ".inv_freq")
"""ESPnet's and NeMo's feature statistics, filters and windows, and rotary frequencies."""

MODULE_NAMES = (
    "encoder",
    "decoder",
    "ctc",
    *(f"encoder.{role}" for role in _ROLES if role != "cross_attention"),
    *(f"decoder.{role}" for role in _ROLES),
)


@dataclass(frozen=True)
class Place:
    modules: tuple[str, ...]
    """The sub-modules that hold the tensor, the most specific first."""

    stack: str | None = None
    """The name of the list of layers that holds it, if one does."""

    layer: int = 0
    part: str = ""
    """Its name within the layer."""

    def in_layer(self, layer: int) -> str:
        """The name of its counterpart in another layer of the stack."""
        return f"{self.stack}.{layer}.{self.part}"


@dataclass(frozen=True)
class Layout:
    places: Mapping[str, Place]
    depths: Mapping[str, int]
    """The number of layers in each stack."""


def layout_of(names: Iterable[str]) -> Layout:
    """Of a whole model, whose names together say more than each does alone."""
    return _layout_of(tuple(names))


@cache
def place_of(name: str) -> Place:
    """As far as one name tells."""
    return _layout_of.__wrapped__((name,)).places[name]


@lru_cache(maxsize=32)
def _layout_of(names: tuple[str, ...]) -> Layout:
    lists: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name in names:
        for stack, layer, part in _numbers(name):
            lists[stack][layer].add(part)
    stacks = {stack for stack, members in lists.items() if _is_stack(stack, members)}
    hears = any(part in _WAVEFORM_FRONT_END for name in names for part in name.split("."))
    spells = hears and any(name.startswith("lm_head.") for name in names)

    places, depths = {}, dict[str, int]()
    for name in names:
        place = Place(("ctc",) if spells and is_ctc_head(name) else _modules_of(name))
        if found := next((number for number in _numbers(name) if number[0] in stacks), None):
            stack, layer, part = found
            if layer >= LAYERS:
                raise InputError(f"the tensor {name} is past the limit of {LAYERS:,} layers. Restore its file.")
            place, depths[stack] = replace(place, stack=stack, layer=layer, part=part), max(lists[stack]) + 1
        places[name] = place
    return Layout(places, depths)


def _modules_of(name: str) -> tuple[str, ...]:
    module = next((_MODULES[part] for part in name.split(".") if part in _MODULES), None)
    role = next((role for role, pattern in _ROLES.items() if pattern.search(name)), None)
    return () if module is None else (module,) if role is None else (f"{module}.{role}", module)


def precedes_layers(name: str, config: Mapping[str, object]) -> bool:
    """Whether a tensor outside the layers acts on their input, and not on their output."""
    if ".encoder.layer_norm." in f".{name}" and config.get("do_stable_layer_norm") is False:
        return True  # wav2vec2 has one name for a norm that is first in some models and last in others.
    return bool(_INPUT_SIDE.search(name))


def is_statistic(name: str) -> bool:
    """Whether it is measured or fixed, and not learnt."""
    return name.endswith((*BATCH_NORM_STATISTICS, *_FIXED_BUFFERS))


def is_ctc_head(name: str) -> bool:
    """Of wav2vec2 and its kin: the last layer, and the adapters that are trained with it for one vocabulary."""
    return bool(_CTC_HEAD.search(name))


def is_training_aid(name: str) -> bool:
    """wav2vec2's mask and quantiser, and `AveragedModel`'s count. Transcription uses none, and a file may lack them."""
    return bool(_TRAINING_AID.search(name))


def _numbers(name: str) -> list[tuple[str, int, str]]:
    return [(name[: found.start()], int(found[1]), name[found.end() :]) for found in _NUMBER.finditer(name)]


def _is_stack(name: str, members: Mapping[int, set[str]]) -> bool:
    """Front ends and `Sequential`s are numbered too. A stack has a usual name, or else repeats one compound block."""
    if _OTHER_LIST.search(name):
        return False
    first = members.get(0, set())
    repeats = len(members) > 1 and all(members.get(layer) == first for layer in range(len(members)))
    return bool(_LAYER_LIST.search(name)) or (repeats and any("." in part for part in first))
