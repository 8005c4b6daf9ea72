"""A refit: correcting a merge's linear layers, first to last, so that it follows each teacher on that teacher's audio.

RegMean fits every layer to the inputs that it had in the teachers. In the merge its inputs are already a little off,
and the errors add up. A refit sees the merge's own inputs Xᵢ, as corrected so far, and the errors Eᵢ of its outputs:

    Δ = (Σ cᵢEᵢᵀXᵢ)(Σ cᵢXᵢᵀXᵢ + εI)⁻¹

where cᵢ is teacher i's emphasis, scaled so that its Gram matrix has a trace equal to its size.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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
from evomerge.evaluation.evaluator import Evaluator
from evomerge.files import hash_values
from evomerge.tensors.engine import TensorEngine
from evomerge.tensors.products import cross_product
from evomerge.tensors.threads import fixed_order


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
    evaluator.load(merge)
    with fixed_order(), ThreadPoolExecutor(threads, initializer=partial(torch.set_num_threads, 1)) as pool:
        traces = [
            evaluator.trace(teacher, own.clips, corrections, settings.catch_up)
            for teacher, own in zip(teachers, audio, strict=True)
        ]
        stops = 0
        while stop := list(filter(None, pool.map(_next_sums, traces))):
            stops += 1
            if not (names := [name for name in stop[0].targets if merge.is_merged(name)]):
                continue
            system = engine.weighted_sum((sums.gram.double() for sums in stop), emphases)
            system.diagonal().add_(settings.ridge)
            targets = [engine.weighted_sum((sums.targets[n].double() for sums in stop), emphases) for n in names]
            if not all(map(engine.is_finite, [system, *targets])):
                raise InputError(f"the refit meets NaN or infinity at {names[0]}. Use checkpoints that are not broken.")
            solved = engine.solve(torch.cat(targets), system).split([len(target) for target in targets])
            # Rounded now, so that later layers make up for it. A correction is small beside its weight.
            corrections |= {n: delta.bfloat16().contiguous() for n, delta in zip(names, solved, strict=True)}
        if not stops:
            raise InputError(
                "the evaluator's `trace` reached no linear layer. Have `forward` call the model that it is given."
            )
        if settings.steps:
            corrections = distil(merge, corrections, settings, teachers, audio, evaluator, pool)
    records = [record for own in audio for record in own.records]
    write_corrections(corrections, Origin(model=merge.refit_key, clips=records), path)
    return path


@torch.inference_mode()
def _next_sums(trace: Iterator[LayerResidual]) -> _Sums | None:
    if (residual := next(trace, None)) is None:
        return None
    x = residual.inputs
    gram = cross_product(x, x)
    scale = len(gram) / (float(gram.trace()) or 1)
    return _Sums(gram * scale, {name: cross_product(errors, x) * scale for name, errors in residual.errors.items()})
