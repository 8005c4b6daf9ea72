"""Two models blended without a recipe file: a share of B for each category of tensor, as in oxidize-merge."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.views import Assembled
from evomerge.errors import InputError, suggest
from evomerge.recipes.recipe import Recipe

_PRESETS = {"kimi-k275": {"attention": 0.3, "mlp": 0.5, "other": 0.4}}

# The first match wins. Norms come first, since they are named after their neighbours: `self_attn_layer_norm`.
_CATEGORIES = {
    "other": re.compile(r"norm|(^|[._])ln\d*([._]|$)"),
    "attention": re.compile(
        r"attn|attention|qkv|(^|[._])([qkvo]|query|key|value)_(proj|net)|sub_layer\.out_projection|(^|\.)att_list\."
    ),
    "mlp": re.compile(
        r"mlp|ffn|feed_?forward|expert|(gate|up|down)_proj|dense_(in|out)|densereludense|(^|\.)(w_?[123]|fc[12])(\.|$)"
        r"|\.\d+\.(linear[12]|intermediate\.dense|output\.dense)\."
    ),
}


@dataclass(frozen=True)
class BlendReport:
    """What `blend` did: how many tensors it blended, in all and by category, and model B's share in each category."""

    output: Path
    dry_run: bool
    blended: int
    copied_from_a: int
    copied_from_b: int
    categories: dict[str, int]
    shares: dict[str, float]


def choose_shares(t: float | None, preset: str | None, **shares: float) -> dict[str, float]:
    """`t` overrides the preset, which overrides the categories' own shares."""
    for flag, value in {"t": t, **{f"{category}-t": share for category, share in shares.items()}}.items():
        if value is not None and not 0 <= value <= 1:
            raise InputError(f"--{flag} is the share of model B, and must lie between 0 and 1, not {value}.")
    shares = dict(_PRESETS[chosen("--preset", preset, _PRESETS)]) if preset else shares
    return shares if t is None else dict.fromkeys(shares, t)


def chosen(flag: str, written: str, known: Collection[str]) -> str:
    if written.lower() not in known:
        raise InputError(f"{flag} cannot be '{written}'. {suggest(written, known)}")
    return written.lower()


def category_of(name: str) -> str:
    return next((category for category, pattern in _CATEGORIES.items() if pattern.search(name.lower())), "other")


def blend_recipe(a: str, b: str, method: str, shares: Mapping[str, float], names: Collection[str]) -> Recipe:
    """`names` are those of the tensors."""
    rules = _filters({name: shares[category_of(name)] for name in names}, shares["other"])

    def written(of_a: bool) -> Any:
        entries = [{"filter": text or "*", "value": 1 - t if of_a else t} for text, t in rules.items()]
        return entries if len(entries) > 1 else entries[0]["value"]

    if method == "slerp":
        return Recipe.parse({"merge_method": method, "models": [a, b], "parameters": {"t": written(False)}})
    models = [{"model": model, "parameters": {"weight": written(model == a)}} for model in (a, b)]
    return Recipe.parse({"merge_method": method, "models": models})


def _filters(wanted: Mapping[str, float], default: float) -> dict[str, float]:
    """Filters that give each tensor its value. The longest go first, so that a whole name is matched by itself."""
    short = {re.sub(r"^.*?\.\d+\.", ".", name): value for name, value in wanted.items() if value != default}
    rules = {text: short[text] for text in sorted(short, key=lambda text: (-len(text), text))} | {"": default}
    if all(next(rules[text] for text in rules if text in name) == value for name, value in wanted.items()):
        return rules
    return {name: wanted[name] for name in sorted(wanted, key=lambda name: (-len(name), name))} | {"": default}


def completed(model: Checkpoint, donor: Checkpoint) -> Checkpoint:
    """With the tensors that only the donor has. Being the same in both, they are copied by any merge."""
    borrowed = {name: (donor, name) for name in only_in(donor, model)}
    # Borrowed layers must be counted, or a loader would leave them out.
    depths = {key: value for key, value in donor.config.items() if borrowed and key.endswith(("_layers", "_layer"))}
    config = {key: depths.get(key, value) for key, value in model.config.items()}
    return Assembled(model, {name: (model, name) for name in model.names} | borrowed, config)


def only_in(holder: Checkpoint, other: Checkpoint) -> list[str]:
    return [name for name in holder.tensors if name not in other.tensors and name not in other.ties]


def check_missing(a: Checkpoint, b: Checkpoint, policy: str) -> None:
    lone = {"a": only_in(a, b), "b": only_in(b, a)}
    for side, holder, other in (("a", a, b), ("b", b, a)):
        if lone[side] and policy != side:
            remedy = f"To copy such tensors, add --missing {side}."
            if all(lone.values()):
                remedy = "Each has tensors that the other lacks, so no --missing helps. Blend fine-tunes of one model."
            more = f" and {len(lone[side]) - 1} more" * (len(lone[side]) > 1)
            raise InputError(
                f"{holder.label} has the tensor {lone[side][0]}{more}, but {other.label} does not. {remedy}"
            )
