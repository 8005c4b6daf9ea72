"""Writing a merge: validated in the pass that writes it, with its report, provenance and card beside it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from evomerge.building.adapter import AdapterReport, PeftAdapter
from evomerge.building.model_card import Scores, model_card
from evomerge.building.provenance import provenance
from evomerge.building.smoke_test import SmokeTest
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.destination import LORA, Destination
from evomerge.checkpoints.views import View
from evomerge.checkpoints.writer import write_checkpoint
from evomerge.errors import InputError
from evomerge.merging.adapted import AdaptedMerge
from evomerge.merging.merged import MergedCheckpoint
from evomerge.merging.validation import Inspected
from evomerge.recipes.recipe import Recipe

_ANYWAY = "`merge`, `blend` and `espnet rebuild` write it anyway with --force, or in Python with strict=False."
_FORCED = "its recipe or its parents have faults, which `evomerge check` names."
"""The faults themselves name local paths, and the record may be published."""


class _ReadTwice(View):
    """Keeps each tensor from its first reading to its second, so that none is merged again for the smoke test."""

    def __init__(self, inner: Checkpoint) -> None:
        super().__init__(inner)
        self._kept: dict[str, Tensor] = {}

    def read(self, name: str) -> Tensor:
        if name in self._kept:
            return self._kept.pop(name)
        return self._kept.setdefault(name, super().read(name))


def refuse(faults: Sequence[str], strict: bool) -> bool:
    """Raises for any fault, or without `strict` logs it. Returns whether there is one."""
    if faults and strict:
        raise InputError("\n".join([*faults, _ANYWAY]))
    for fault in faults:
        logging.getLogger("evomerge").warning(f"WARNING: {fault}")
    return bool(faults)


def publish(
    merged: MergedCheckpoint,
    recipe: Recipe,
    parents: Mapping[str, Checkpoint],
    out: Path | Destination,
    *,
    smoke_test: SmokeTest | None = None,
    strict: bool = False,
    forced: bool = False,
    metadata: Mapping[str, str] | None = None,
    scores: Scores | None = None,
    shown: Path | None = None,
) -> None:
    """`parents` go by their names in `recipe`. Odd weights or transcripts are logged, and with `strict` raise.

    Only a model that has been scored, or that the user insists on, may go without `strict`. `forced` says that it has
    faults that were not refused. `shown` is where a folder will lie, if it is moved afterwards.
    A merge that is an adapter is written as one, unless `out` is a file or has another format.
    """
    out = out if isinstance(out, Destination) else Destination(out)
    inspected = Inspected(merged)
    model = _ReadTwice(inspected) if smoke_test else inspected
    failures = [_FORCED] if forced else []
    written: Checkpoint = model
    notes: dict[str, Any] = {"metadata": dict(metadata)} if metadata else {}
    if isinstance(merged, AdaptedMerge) and out.format in (None, LORA) and not out.is_file:
        for name in merged.tensors:
            model.read(name)  # So that it is validated.
        out = replace(out, format=LORA)
        written = PeftAdapter(merged, str(recipe.base_model))
        notes["adapter"] = vars(AdapterReport.of(merged))

    def note(failure: str | None) -> None:
        if failure and strict:
            raise InputError(f"validation failed, so nothing was written: {failure} {_ANYWAY}")
        if failure:
            failures.append(failure)

    with provenance(recipe, parents, merged.device) as origin:

        def record() -> dict[str, Any]:
            note(inspected.failure())
            tiers = {**inspected.report(), "transcription": None}
            if smoke_test:
                tiers["transcription"], failure = smoke_test.run(model, list(parents.values()))
                note(failure)
            return {**origin(), **notes, "validation": {"passed": not failures, "failures": failures, **tiers}}

        card = model_card(recipe, merged, scores, as_adapter=out.format == LORA)
        write_checkpoint(written, out, record, metadata or {}, card)
    out = Destination(shown) if shown else out
    for failure in failures:
        logging.getLogger("evomerge").warning(
            f"WARNING: {out.path} is written, but FAILED VALIDATION: {failure} The report is {out.record_path}."
        )
