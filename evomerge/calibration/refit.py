"""A refit: correcting a merge's linear layers, first to last, so that it follows each teacher on that teacher's audio.

RegMean fits every layer to the inputs that it had in the teachers. In the merge its inputs are already a little off,
and the errors add up. A refit sees the merge's own inputs Xᵢ, as corrected so far, and the errors Eᵢ of its outputs:

    Δ = (Σ cᵢEᵢᵀXᵢ)(Σ cᵢXᵢᵀXᵢ + εI)⁻¹

where cᵢ is teacher i's emphasis, scaled so that its Gram matrix has a trace equal to its size.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from evomerge.calibration.audio import CalibrationSet, PreparedAudio
from evomerge.calibration.corrections import Correctable, write_corrections
from evomerge.calibration.distillation import distil
from evomerge.calibration.fitted import Origin
from evomerge.calibration.protocols import LayerResidual, SupportsRefit
from evomerge.calibration.settings import Refit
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


def corrections_key(merge: Correctable, audio: Sequence[CalibrationSet], device: str) -> str:
    return hash_values("corrections", merge.refit_key, [clips.digest for clips in audio], device)


def refit(
    merge: Correctable,
    settings: Refit,
    teachers: Sequence[Checkpoint],
    audio: Sequence[PreparedAudio],
    evaluator: Evaluator,
    threads: int,
    path: Path,
) -> Path:
    """Write the corrections of `merge`, which has none yet. There is audio for each teacher.

    Each teacher's sums are made on one thread, so the bits do not depend on the number of threads.
    """
    assert isinstance(evaluator, SupportsRefit)
    engine = TensorEngine()
    emphases = [teacher.emphasis for teacher in settings.teachers]
    corrections: dict[str, Tensor] = {}
    release(evaluator)
    evaluator.load(merge)
    with side_by_side(threads, merge.device) as pool:
        traces = [
            evaluator.trace(teacher, own.clips, corrections, settings.catch_up)
            for teacher, own in zip(teachers, audio, strict=True)
        ]
        stops = 0
        while total := _weighted(pool.map(_next_sums, traces), emphases):
            stops += 1
            if not (names := [name for name in total.targets if merge.is_merged(name)]):
                continue
            system, targets = total.gram, [total.targets[name] for name in names]
            system.diagonal().add_(settings.ridge)
            if not all(map(engine.is_finite, [system, *targets])):
                raise InputError(f"the refit meets NaN or infinity at {names[0]}. Use checkpoints that are not broken.")
            solved = engine.solve(torch.cat(targets), system).split([len(target) for target in targets])
            # Rounded now, so that later layers make up for it. A correction is small beside its weight.
            corrections |= {n: set_apart(delta.bfloat16().contiguous()) for n, delta in zip(names, solved, strict=True)}
            del total, system, targets, solved
        if not stops:
            raise InputError(
                "the evaluator's `trace` reached no linear layer. Have `forward` call the model that it is given."
            )
        release_free_pages()
        if settings.steps:
            corrections = distil(merge, corrections, settings, teachers, audio, evaluator, pool)
    records = [record for own in audio for record in own.records]
    write_corrections(corrections, Origin(model=merge.refit_key, clips=records), path)
    return path


def _weighted(each: Iterable[_Sums | None], emphases: Sequence[float]) -> _Sums | None:
    """In float64. A teacher's sums are dropped as soon as they are added."""
    total = None
    for sums, emphasis in zip(each, emphases, strict=True):
        if sums is None:
            continue
        gram = sums.gram.to(torch.float64, copy=True).mul_(emphasis)
        targets = {name: target.double() * emphasis for name, target in sums.targets.items()}
        if total is None:
            total = _Sums(gram, targets)
        else:
            total.gram.add_(gram)
            for name, target in targets.items():
                total.targets[name].add_(target)
        del sums, gram, targets
    return total


@torch.inference_mode()
def _next_sums(trace: Iterator[LayerResidual]) -> _Sums | None:
    if (residual := next(trace, None)) is None:
        return None
    x = residual.inputs
    gram = cross_product(x, x)
    scale = len(gram) / (float(gram.trace()) or 1)
    return _Sums(gram.mul_(scale), {name: cross_product(errors, x) * scale for name, errors in residual.errors.items()})
