"""Where a model's configuration states its layers, and what goes stale when they move."""

from collections.abc import Mapping, Sequence
from typing import Any

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.layout import place_of
from evomerge.checkpoints.views import Companions, as_companion, read_companion
from evomerge.errors import InputError

# Transformers reads Whisper's `num_hidden_layers` as a second name for `encoder_layers`.
_ONE_STACK = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
DEPTH_KEYS = {
    "encoder": ("encoder_layers", "num_encoder_layers", "encoder_num_hidden_layers", *_ONE_STACK),
    "decoder": ("decoder_layers", "num_decoder_layers", "decoder_num_hidden_layers"),
}

_PER_LAYER_KEYS = ("layer_types", "mlp_layer_types", "no_rope_layers")

Origins = Sequence[tuple[Checkpoint, int]]
"""For each layer of a new stack, the model that it comes from and its number there."""


def restacked_config(model: Checkpoint, config: Mapping[str, Any], stack: str, depth: int, origins: Origins) -> dict:
    """`config`, which is of a model whose `stack` has `depth` layers, for one that has the layers of `origins`."""
    config, side = dict(config), (place_of(stack).modules or ["encoder"])[-1]
    if nested := next((key for key in (side, f"{side}_config") if isinstance(config.get(key), dict)), None):
        section = config[nested] = dict(config[nested])
    else:
        section = config
    own = [key for key in DEPTH_KEYS.get(side, ()) if key in section]
    keys = own or [key for key in DEPTH_KEYS["encoder"] if key in section]
    if config and len(origins) != depth and depth not in (section[key] for key in keys):
        raise InputError(
            f"the config.json of {model.label} has no known key for the number of layers in {stack}, so it cannot be "
            f"rewritten. Keep {depth} layers, or name the files of weights and write the config yourself."
        )
    if len(origins) != depth:
        section |= dict.fromkeys(keys, len(origins))
    for key in _PER_LAYER_KEYS:
        if isinstance(section.get(key), list) and len(section[key]) == depth:
            lists = [(origin.config.get(nested or "", origin.config).get(key), layer) for origin, layer in origins]
            if any(kinds and not (isinstance(kinds, list) and layer < len(kinds)) for kinds, layer in lists):
                raise InputError(f"`{key}` in a model's config.json lacks some of its layers. Restore the file.")
            section[key] = [kinds[layer] if kinds else section[key][0] for kinds, layer in lists]
    return config


def restacked_companions(companions: Companions, stack: str, origins: Origins) -> Companions:
    """Whisper's word timestamps use listed (layer, head) pairs of the decoder. Each pair follows its layer."""
    generation = read_companion(companions, "generation_config.json")
    if "decoder" not in place_of(stack).modules or not generation:
        return companions
    models = {model for model, _ in origins}
    listed = {m: read_companion(m.companions(), "generation_config.json").get("alignment_heads") or () for m in models}
    heads = [[new, head] for new, (model, old) in enumerate(origins) for layer, head in listed[model] if layer == old]
    if heads == (generation.pop("alignment_heads", None) or []):
        return companions
    if heads:
        generation["alignment_heads"] = heads
    return {**companions, "generation_config.json": as_companion(generation)}
