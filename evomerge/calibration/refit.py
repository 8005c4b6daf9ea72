"""A refit: correcting a merge's linear layers, first to last, so that it follows each teacher on that teacher's audio.

RegMean fits every layer to the inputs that it had in the teachers. In the merge its inputs are already a little off,
and the errors add up. A refit sees the merge's own inputs Xᵢ, as corrected so far, and the errors Eᵢ of its outputs:

    Δ = (Σ cᵢEᵢᵀXᵢ)(Σ cᵢXᵢᵀXᵢ + εI)⁻¹

where cᵢ is teacher i's emphasis, scaled so that its Gram matrix has a trace equal to its size.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from evomerge.calibration.audio import CalibrationSet, PreparedAudio
from evomerge.calibration.corrections import Correctable, write_corrections
from evomerge.calibration.distillation import distil
from evomerge.calibration.fitted import Origin
from evomerge.calibration.protocols import LayerResidual, NormResidual, SupportsRefit
from evomerge.calibration.running_statistics import Moments, moments_of, remeasured
from evomerge.calibration.settings import Refit
from evomerge.calibration.statistics import trace_scale
from evomerge.calibration.truncation import RankLimit
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import Evaluator, release
from evomerge.files import hash_values
from evomerge.tensors.engine import TensorEngine
from evomerge.tensors.keeping import release_free_pages, set_apart
from evomerge.tensors.products import cross_product
from evomerge.tensors.threads import side_by_side


class _Sums(NamedTuple):
    """One teacher's terms of the equation above, for the layers that share an input."""

    gram: Tensor
    targets: dict[str, Tensor]


_Part = _Sums | Moments | LayerResidual
"""What one teacher brings to a stop. A residual without errors is kept as it is, since the layer may be frozen."""


def corrections_key(merge: Correctable, audio: Sequence[CalibrationSet], device: str) -> str:
    return hash_values("corrections", merge.refit_key, [clips.digest for clips in audio], device)


def refit(
    merge: Correctable,
    settings: Refit,
    audio: Sequence[PreparedAudio],
    evaluator: Evaluator,
    threads: int,
    path: Path,
    base: Checkpoint | None = None,
) -> Path:
    """Write the corrections of `merge`, which has none yet. There is audio for each teacher. A `rank` needs the base.

    Each teacher's sums are made on one thread, so the bits do not depend on the number of threads.
    """
    assert isinstance(evaluator, SupportsRefit)
    emphases = [teacher.emphasis for teacher in settings.teachers]
    corrections: dict[str, Tensor] = {}
    limit = RankLimit(merge, base, settings.rank) if base and settings.rank else None
    release(evaluator)
    evaluator.load(merge)
    with side_by_side(threads, merge.device) as pool:
        traces = [
            evaluator.trace(teacher, own.clips, corrections, settings.catch_up)
            for teacher, own in zip(merge.teachers, audio, strict=True)
        ]
        advance = partial(_next_part, merge)
        stops = 0
        while (found := _at_next_stop(merge, pool.map(advance, traces), emphases, settings.ridge, limit)) is not None:
            corrections |= found
            stops += 1
        if not stops:
            raise InputError(
                "the evaluator's `trace` reached no linear layer. Have `forward` call the model that it is given."
            )
        release_free_pages()
        if settings.steps:
            corrections = distil(merge, corrections, settings, audio, evaluator, pool)
    records = [record for own in audio for record in own.records]
    write_corrections(corrections, Origin(model=merge.refit_key, clips=records), path)
    return path


def _at_next_stop(
    merge: Correctable, parts: Iterable[_Part | None], emphases: Sequence[float], ridge: float, limit: RankLimit | None
) -> dict[str, Tensor] | None:
    """The corrections there, or None if the traces have ended. A teacher's sums are dropped once they are added."""
    total: _Sums | None = None
    moments: list[Moments] = []
    exact: list[tuple[LayerResidual, float]] = []
    for part, emphasis in zip(parts, emphases, strict=True):
        if part is None:
            return None
        if isinstance(part, Moments):
            moments.append(part)
        elif isinstance(part, LayerResidual):
            exact.append((part, emphasis))
        elif part.targets:
            total = _added(total, part, emphasis)
        del part
    if moments and merge.is_merged(f"{moments[0].layer}.weight"):
        return remeasured(merge, moments, emphases)
    if not total:
        return {}
    for residual, emphasis in exact:
        total = _added(total, _sums(residual.inputs, {}), emphasis)
    return _solved(merge, total, ridge, limit)


def _added(total: _Sums | None, sums: _Sums, emphasis: float) -> _Sums:
    """In float64, and in place."""
    gram = sums.gram.to(torch.float64, copy=True).mul_(emphasis)
    targets = {name: target.double() * emphasis for name, target in sums.targets.items()}
    if total is None:
        return _Sums(gram, targets)
    total.gram.add_(gram)
    for name, target in targets.items():
        total.targets[name].add_(target)
    return total


def _solved(merge: Correctable, total: _Sums, ridge: float, limit: RankLimit | None) -> dict[str, Tensor]:
    engine, system = TensorEngine(), total.gram
    names, targets = list(total.targets), list(total.targets.values())
    system.diagonal().add_(ridge)
    if not all(map(engine.is_finite, [system, *targets])):
        raise InputError(f"the refit meets NaN or infinity at {names[0]}. Use checkpoints that are not broken.")
    solved = engine.solve(torch.cat(targets), system).split([len(target) for target in targets])
    if limit:
        solved = tuple(limit.held(name, delta, system) for name, delta in zip(names, solved, strict=True))
    # Rounded now, so that later layers make up for it. A correction is small beside its weight.
    rounded = (delta.bfloat16().contiguous() for delta in solved)
    return {name: set_apart(one.view(merge.info(name).shape)) for name, one in zip(names, rounded, strict=True)}


@torch.inference_mode()
def _next_part(merge: Correctable, trace: Iterator[LayerResidual | NormResidual]) -> _Part | None:
    residual = next(trace, None)
    if isinstance(residual, NormResidual):
        return moments_of(residual)
    if not (residual and residual.errors):
        return residual
    wanted = {name: errors for name, errors in residual.errors.items() if merge.is_merged(name)}
    return _sums(residual.inputs, wanted) if wanted else _Sums(torch.empty(0), {})


def _sums(x: Tensor, errors: Mapping[str, Tensor]) -> _Sums:
    gram = cross_product(x, x)
    scale = trace_scale(gram)
    return _Sums(gram.mul_(scale), {name: cross_product(own, x) * scale for name, own in errors.items()})
