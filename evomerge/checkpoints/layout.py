"""What tensors' names say: their sub-module, their role and their layer."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.family import Family, family_of, known_families, matches
from evomerge.config.documents import FieldError
from evomerge.errors import InputError, suggest
from evomerge.limits import LAYERS

WHOLE_MODEL = "default"
"""The module that holds whatever no other does. It is mergekit's name for the one module of a model."""

_NUMBER = re.compile(r"\.(\d+)\.")
_LAYER_LIST = re.compile(r"(^|\.)(layers?|(res)?blocks?|blk|h|encoders|decoders)$")
_OTHER_LIST = re.compile(r"conv|embed|feature_extractor|front_?end|subsampl|adapter|(pre|post)net|head|tdnn")


@dataclass(frozen=True)
class Place:
    """Where one tensor lies in its model."""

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
    """The places of all a model's tensors."""

    places: Mapping[str, Place]
    depths: Mapping[str, int]
    """The number of layers in each stack."""


def module_names() -> list[str]:
    """Those that a recipe or a study may name, in a model of any family."""
    tables = [table for family in known_families().values() for table in (family.modules, family.module_patterns)]
    modules = dict.fromkeys(module for table in tables for module in table.values())
    parts = [f"{module}.{role}" for module in modules if module not in ("ctc", "joint") for role in family_of().roles]
    return [*modules, *(part for part in parts if part != "encoder.cross_attention")]


def check_module_name(name: str, *keys: str | int) -> None:
    if name != WHOLE_MODEL and name not in module_names():
        raise FieldError(f"unknown module '{name}'. {suggest(name, module_names())}", *keys)


def layout_of(names: Iterable[str], family: Family) -> Layout:
    """Of a whole model, whose names together say more than each does alone."""
    return _layout_of(tuple(names), family)


@lru_cache(maxsize=32)
def _layout_of(names: tuple[str, ...], family: Family) -> Layout:
    lists: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name in names:
        for stack, layer, part in _numbers(name):
            lists[stack][layer].add(part)
    stacks = {stack for stack, members in lists.items() if matches(family.stacks, stack) or _is_stack(stack, members)}
    is_ctc = all(any(re.search(sign, name) for name in names) for sign in family.ctc_signs)

    present = {module for name in names for module in modules_of(name, family)}

    places = {}
    depths: dict[str, int] = {}
    for name in names:
        place = Place(("ctc",) if is_ctc and matches(family.ctc_head, name) else _modules_among(name, family, present))
        if found := next((number for number in _numbers(name) if number[0] in stacks), None):
            stack, layer, part = found
            if layer >= LAYERS:
                raise InputError(f"the tensor {name} is past the limit of {LAYERS:,} layers. Restore its file.")
            place = replace(place, stack=stack, layer=layer, part=part)
            depths[stack] = max(lists[stack]) + 1
        places[name] = place
    return Layout(places, depths)


def modules_of(name: str, family: Family) -> tuple[str, ...]:
    """Of a tensor or a stack, as far as its own name tells. The most specific comes first."""
    module = next(filter(None, (_module_of_part(part, family) for part in name.split("."))), None)
    role = next((role for role, patterns in family.roles.items() if matches(patterns, name)), None)
    return () if module is None else (module,) if role is None else (f"{module}.{role}", module)


def precedes_layers(name: str, model: Checkpoint) -> bool:
    """Whether a tensor outside the layers acts on their input, and not on their output."""
    further = (patterns for key, patterns in model.family.inputs_unless.items() if model.config.get(key) is False)
    return matches(sum(further, model.family.inputs), name)


def _modules_among(name: str, family: Family, present: Collection[str]) -> tuple[str, ...]:
    """In a transducer, projections belong to the joint network. In a speech LLM, the output layer is the decoder's."""
    modules = modules_of(name, family)
    if "joint" in present and {"projector", "joint"} & set(modules):
        return ("joint",)
    if not modules and "projector" in present and "decoder" in present and name.split(".")[0] in family.output_layers:
        return ("decoder",)
    return modules


@lru_cache(maxsize=2**12)
def _module_of_part(part: str, family: Family) -> str | None:
    by_pattern = (module for pattern, module in family.module_patterns.items() if re.fullmatch(pattern, part))
    return family.modules.get(part) or next(by_pattern, None)


def _numbers(name: str) -> list[tuple[str, int, str]]:
    return [(name[: found.start()], int(found[1]), name[found.end() :]) for found in _NUMBER.finditer(name)]


def _is_stack(name: str, members: Mapping[int, set[str]]) -> bool:
    """Front ends and `Sequential`s are numbered too. A stack has a usual name, or else repeats one compound block."""
    if _OTHER_LIST.search(name):
        return False
    first = members.get(0, set())
    repeats = len(members) > 1 and all(members.get(layer) == first for layer in range(len(members)))
    return bool(_LAYER_LIST.search(name)) or (repeats and any("." in part for part in first))
