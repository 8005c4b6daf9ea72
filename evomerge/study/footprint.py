"""What calibration and the refit take of memory and disk, from the model's shape and the length of their audio."""

import os
from collections.abc import Iterable
from statistics import mode

from evomerge.calibration.audio import CalibrationSet
from evomerge.calibration.condensed import condensed_bytes
from evomerge.calibration.protocols import SupportsDistillation, SupportsStreaming, trace_cost
from evomerge.calibration.statistics import gram_bytes, linear_shapes
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.layout import WHOLE_MODEL, layout_of
from evomerge.study.loaded import LoadedStudy
from evomerge.study.space import BASE

_FRAMES_PER_SECOND, _FRAMES_PER_CLIP, _FRAMES_PER_MODEL = 50, 24, 1500
_DISTILLATION_BYTES, _TRAINED_COPIES = 1.1e9, 16
"""At most, and else for each weight of the linear layers."""


def gram_bytes_held(study: LoadedStudy) -> float:
    """By each worker that calibrates a model of its own."""
    return gram_bytes(study.checkpoints[BASE]) if study.calibration.audio and not study.regression else 0


def fitting_bytes(study: LoadedStudy) -> float:
    """Beside the model itself, at the peak of solving directions or of the refit."""
    plan, base = study.calibration, study.checkpoints[BASE]
    shapes = list(_searched_shapes(study).values())
    if not (shapes and (plan.audio or plan.teachers)):
        return 0.0
    width = mode(inputs for _, inputs in shapes)
    system = 4 * max(inputs for _, inputs in shapes) ** 2
    weights = sum(outputs * inputs for outputs, inputs in shapes)

    def walking(sets: list[CalibrationSet], models: int) -> float:
        streams = models * trace_cost(study.evaluator).streams
        lanes = 1 if study.device == "cuda" else min(len(sets), os.cpu_count() or 1)
        return 4 * width * streams * _frames(sets) + system * (5 + 2 * lanes)

    is_streamed = study.regression and isinstance(study.evaluator, SupportsStreaming)
    calibrating = walking(list(plan.audio.values()), 1) if is_streamed else gram_bytes(base) * bool(plan.audio)
    if len(plan.teachers) < 2:
        return calibrating
    distilling = min(_DISTILLATION_BYTES, _TRAINED_COPIES * weights) * isinstance(study.evaluator, SupportsDistillation)
    tracing = walking([audio for _, audio in plan.teachers.values()], 2)
    return max(calibrating, 2 * weights + max(tracing, distilling))


def stored_bytes(study: LoadedStudy) -> float:
    """Of the statistics and the corrections that a run's folder will hold."""
    plan, base = study.calibration, study.checkpoints[BASE]
    corrections = 2 * sum(outputs * inputs for outputs, inputs in _searched_shapes(study).values())
    if study.regression and plan.audio:
        statistics = sum(_direction_bytes(study.checkpoints[name], study) for name in study.settings.models)
        statistics += len(plan.audio) * sum(condensed_bytes(inputs) for _, inputs in linear_shapes(base).values())
    else:
        statistics = len(plan.audio) * gram_bytes(base)
    return statistics + corrections * (len(plan.teachers) > 1)


def scratch_bytes(study: LoadedStudy) -> float:
    """Of the Gram matrices that are stored until the directions are solved."""
    is_stored = study.regression and not isinstance(study.evaluator, SupportsStreaming)
    return len(study.calibration.audio) * gram_bytes(study.checkpoints[BASE]) if is_stored else 0


def _searched_shapes(study: LoadedStudy) -> dict[str, tuple[int, ...]]:
    """Of the linear layers in the modules that are merged."""
    base = study.checkpoints[BASE]
    places = layout_of(base.names, base.family).places
    shapes = linear_shapes(base).items()
    return {name: shape for name, shape in shapes if {WHOLE_MODEL, *places[name].modules} & set(study.modules)}


def _direction_bytes(model: Checkpoint, study: LoadedStudy) -> int:
    base, total = study.checkpoints[BASE], 0
    for name, (outputs, inputs) in _searched_shapes(study).items():
        if change := model.low_rank(name):
            total += 2 * len(change.down) * (outputs + inputs)
        elif name in model.tensors and model.identity(name) != base.identity(name):
            total += 2 * outputs * inputs
    return total


def _frames(sets: Iterable[CalibrationSet]) -> float:
    return sum(_FRAMES_PER_SECOND * one.seconds + _FRAMES_PER_CLIP * len(one.clips) + _FRAMES_PER_MODEL for one in sets)
