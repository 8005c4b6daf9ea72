"""What a tensor's name says: its sub-module, its role and its layer."""

import re
from dataclasses import dataclass
from functools import cache

TIED_NAMES = {"proj_out.weight": "model.decoder.embed_tokens.weight"}
"""Names that some checkpoints of a model hold and others leave out, each with the tensor that it then equals."""

_MODULES = {"encoder": "encoder", "decoder": "decoder", "proj_out": "decoder", "ctc": "ctc"}

# The first match wins: `self_attn_layer_norm` is a norm, and `encoder_attn` is not self-attention.
_ROLES = {
    "norm": re.compile(r"norm|(^|[._])ln([._]|$)"),
    "cross_attention": re.compile(r"encoder_attn|cross_attn|src_attn"),
    "attention": re.compile(r"attn|attention"),
    "mlp": re.compile(r"\.fc[12]\.|mlp|feed_forward"),
    "embedding": re.compile(r"embed|proj_out|encoder\.conv[12]\."),
}
_LAYER = re.compile(r"^(.*?)\.(\d+)\.")
_BATCH_NORM_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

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

    stack: str | None
    """The name of the list of layers that holds it, if one does."""

    layer: int


@cache
def place_of(name: str) -> Place:
    module = next((_MODULES[part] for part in name.split(".") if part in _MODULES), None)
    role = next((role for role, pattern in _ROLES.items() if pattern.search(name)), None)
    modules = () if module is None else (module,) if role is None else (f"{module}.{role}", module)
    layer = _LAYER.match(name)
    return Place(modules, layer[1], int(layer[2])) if layer else Place(modules, None, 0)


def is_statistic(name: str) -> bool:
    return name.endswith(_BATCH_NORM_STATISTICS)
