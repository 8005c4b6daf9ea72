"""Where a model's configuration states its layers, and how it changes when they move."""

from collections.abc import Mapping
from typing import Any

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.family import Origins
from evomerge.checkpoints.layout import modules_of
from evomerge.errors import InputError

_PER_LAYER_KEYS = ("layer_types", "mlp_layer_types", "no_rope_layers")


def restacked_config(model: Checkpoint, config: Mapping[str, Any], stack: str, depth: int, origins: Origins) -> dict:
    """`config`, which is of a model whose `stack` has `depth` layers, for one that has the layers of `origins`."""
    config = dict(config)
    side = (modules_of(stack, model.family) or ["encoder"])[-1]
    if nested := next((key for key in (side, f"{side}_config") if isinstance(config.get(key), dict)), None):
        section = config[nested] = dict(config[nested])
    else:
        section = config
    own = [key for key in model.family.depth_keys.get(side, ()) if key in section]
    keys = own or [key for key in model.family.depth_keys["encoder"] if key in section]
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
