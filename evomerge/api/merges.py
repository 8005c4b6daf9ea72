"""Building one merge."""

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evomerge.building import blending
from evomerge.building.adapter import AdapterReport, as_adapter, format_with
from evomerge.building.blending import BlendReport, category_of, chosen, only_in
from evomerge.building.faults import faults
from evomerge.building.from_files import FileMerge
from evomerge.building.provenance import named_models, with_pins
from evomerge.building.publishing import publish, refuse
from evomerge.building.smoke_test import SmokeTest
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.destination import LORA, Destination
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.private import public_name
from evomerge.checkpoints.sources import locate
from evomerge.checkpoints.writer import check_destination
from evomerge.errors import InputError
from evomerge.merging.adapted import AdaptedMerge
from evomerge.merging.engine import MergeEngine
from evomerge.recipes.recipe import Recipe
from evomerge.speech.source import DataSource
from evomerge.tensors.device import choose_device

_log = logging.getLogger("evomerge")


def merge(
    recipe: str | Path | Recipe | Mapping[str, Any],
    out: str | Path,
    *,
    format: str | None = None,
    rank: int | None = None,
    max_shard_gib: float = 5.0,
    data: str | Path | Mapping[str, Any] | None = None,
    language: str | None = None,
    strict: bool = True,
    overwrite: bool = False,
    device: str = "auto",
) -> Path:
    """Build a recipe (a file, a Recipe, or a mapping shaped like the file) and write the model to `out`.

    With `data` (a path, or a data source as a study has it), the merge must also transcribe a few clips. A broken merge
    raises InputError, and `out` stays as it is. With `strict=False` it is written, and a warning is logged.

    With `format="lora"` it is one PEFT adapter of at most `rank`. If that truncates it, it is scored on all of `data`.
    """
    if language and not data:
        raise InputError("--language is that of the clips in --data. Name a manifest too, or leave it out.")
    if isinstance(recipe, str | Path):
        recipe = Recipe.load(recipe)
    else:
        recipe = (recipe if isinstance(recipe, Recipe) else Recipe.parse(recipe)).located([Path.cwd()])
    destination = Destination(Path(out), format_with(rank, format), max_shard_gib)
    recipe = as_adapter(recipe, rank) if destination.format == LORA else recipe
    device = _device_for(recipe, device)
    if recipe.pins and recipe.pins.device:
        recipe = recipe.model_copy(update={"pins": recipe.pins.model_copy(update={"device": device})})
    load = ModelLoader(recipe.base_model, recipe.format)
    planned = FileMerge(recipe, load, device)
    check_destination(destination, planned.inputs, overwrite)
    model = planned.unfitted
    forced = refuse(faults(recipe, model, load), strict)
    smoke_test = SmokeTest(model, DataSource.of(data), language, device) if data else None
    with planned.built() as (merged, pinned):
        parents = {name: load(name) for name in named_models(recipe)}
        recipe = with_pins(recipe, pinned)
        is_scored = not smoke_test and recipe.pins and recipe.pins.scored == merged.fingerprint
        strict = strict and not is_scored
        publish(merged, recipe, parents, destination, smoke_test=smoke_test, strict=strict, forced=forced)
        if isinstance(merged, AdaptedMerge):
            _log.warning(AdapterReport.of(merged))
            if not (merged.is_exact or is_scored):
                _report_loss(merged, planned.rebuilt(pinned.with_adapter(None)), smoke_test)
    return Path(out)


def _report_loss(adapter: Checkpoint, whole: Checkpoint, smoke_test: SmokeTest | None) -> None:
    if not smoke_test:
        _log.warning("To learn what that costs in errors, add --data, or use `evomerge evaluate`.")
        return
    ours, theirs = smoke_test.score_all([adapter, whole])
    _log.warning(
        f"On the {ours.utterances:,} clips of --data, the adapter's {ours.metric.upper()} is {100 * ours.rate:.1f}%. "
        f"Before truncation it is {100 * theirs.rate:.1f}%."
    )


def _device_for(recipe: Recipe, asked: str) -> str:
    """`auto` takes the device that the recipe pins, if this machine has it."""
    pinned = recipe.pins.device if recipe.pins else None
    device = choose_device("cpu" if (asked.lower(), pinned) == ("auto", "cpu") else asked)
    if pinned not in (None, device):
        _log.warning(
            f"The recipe's model was built on {pinned}, and this one is built on {device}. Their weights may differ in "
            "the last bits."
        )
    return device


def blend(
    a: str | Path,
    b: str | Path,
    out: str | Path,
    *,
    method: str = "slerp",
    t: float | None = None,
    attention_t: float = 0.3,
    mlp_t: float = 0.5,
    other_t: float = 0.4,
    missing: str = "error",
    preset: str | None = None,
    dry_run: bool = False,
    max_shard_gib: float = 5.0,
    strict: bool = True,
    overwrite: bool = False,
    device: str = "auto",
) -> BlendReport:
    """Interpolate two models. Each t is the share of `b`; `t` overrides `preset`, which overrides the other three."""
    method = chosen("--method", method, ("slerp", "linear"))
    missing = chosen("--missing", missing, ("error", "a", "b"))
    shares = blending.choose_shares(t, preset, attention=attention_t, mlp=mlp_t, other=other_t)
    destination = Destination(Path(out), None, max_shard_gib)
    a, b = (locate(str(model), [Path.cwd()]) for model in (a, b))
    if a == b:
        raise InputError(f"A and B are both {a}. Name two models.")
    first, second = map(ModelLoader(), (a, b))
    blending.check_missing(first, second, missing)
    models = {a: blending.completed(first, second), b: blending.completed(second, first)}
    recipe = blending.blend_recipe(a, b, method, shares, models[a].names)
    merged = MergeEngine(models.__getitem__, device=choose_device(device)).build(recipe)
    check_destination(destination, merged.files, overwrite)
    destination.format_for(merged)  # So that a dry run refuses what the writer would.
    forced = refuse(faults(recipe, merged, {a: first, b: second}.__getitem__), strict)
    if not dry_run:
        notes = {"method": method, "model_a": public_name(a), "model_b": public_name(b), "missing": missing}
        notes |= {f"{category}_t": str(share) for category, share in shares.items()}
        publish(merged, recipe, {a: first, b: second}, destination, strict=strict, forced=forced, metadata=notes)
    from_b = only_in(second, first)
    lone = {*only_in(first, second), *from_b}
    counts = Counter(category_of(name) for name in merged.tensors if merged.is_merged(name) and name not in lone)
    return BlendReport(
        output=Path(out),
        dry_run=dry_run,
        blended=counts.total(),
        copied_from_a=len(merged.tensors) - counts.total() - len(from_b),
        copied_from_b=len(from_b),
        categories={category: counts[category] for category in shares},
        shares=shares,
    )
