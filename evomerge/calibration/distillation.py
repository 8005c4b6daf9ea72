"""The refit's closing steps: gradient descent on the divergence of the merge's predictions from each teacher's.

The solved corrections match activations, and take every direction to be as important as any other. These steps go by
what is written in the end. The teachers supply the transcripts, so none are needed.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evomerge.calibration.audio import PreparedAudio
from evomerge.calibration.corrections import Correctable, Corrected
from evomerge.calibration.protocols import Forced, SupportsDistillation, Transcription
from evomerge.calibration.settings import Refit
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import Evaluator, in_batches

_CONTENDERS = 32
"""So many of a teacher's likeliest tokens are kept for each position."""

_TEMPERATURE = 2.0
"""Of a second divergence, among those tokens alone. It teaches their order where the teacher is sure of the first."""

STEP_CLIPS, SHARDS = 16, 4
"""A step's clips come in shards, each of which has one thread. So the bits do not depend on the number of threads."""

_PACE = 0.0075
"""Adam's rate for a tensor, as a share of the root mean square of the teachers' differences from the merge there."""

_WARM_UP = 5
_BATCH = 8


@dataclass(frozen=True)
class _Lesson:
    """What a teacher makes of one clip."""

    text: Transcription
    contenders: Tensor
    """(positions, tokens)."""

    log_probabilities: Tensor
    emphasis: float


_Example = tuple[Any, _Lesson]
"""A clip as the merge encodes it, and its lesson."""


def distil(
    merge: Correctable,
    corrections: Mapping[str, Tensor],
    settings: Refit,
    audio: Sequence[PreparedAudio],
    evaluator: Evaluator,
    pool: Executor,
) -> dict[str, Tensor]:
    """The corrections, with what the steps add to them. Each of the pool's workers must use one thread."""
    assert isinstance(evaluator, SupportsDistillation)
    teachers, lessons = merge.teachers, []
    for teacher, own, given in zip(teachers, audio, settings.teachers, strict=True):
        evaluator.load(teacher)
        teach = partial(_teach, evaluator.forcing(own.clips), given.emphasis)
        lessons.append([lesson for batch in pool.map(teach, in_batches(own.clips, _BATCH)) for lesson in batch])
    corrected = Corrected(merge, corrections)
    evaluator.load(corrected)
    student = evaluator.forcing([clip for own in audio for clip in own.clips])
    examples = []
    for own, taught in zip(audio, lessons, strict=True):
        encoded = [one for batch in pool.map(student.encode, in_batches(own.clips, _BATCH)) for one in batch]
        examples.append(list(zip(encoded, taught, strict=True)))

    device = lessons[0][0].contenders.device
    start = {name: corrected.read(name).to(device, torch.float32) for name in student.trained if merge.is_merged(name)}
    rates = {name: _PACE * _distance(weight, name, teachers) for name, weight in start.items()}
    weights = {name: weight.clone() for name, weight in start.items() if rates[name]}
    if weights:
        _descend(student, weights, rates, _in_turn(examples), settings.steps, pool)
    added = {name: weight - start[name] + corrections.get(name, 0) for name, weight in weights.items()}
    if not all(one.isfinite().all() for one in added.values()):
        raise InputError("the refit's steps meet NaN or infinity. Use checkpoints that are not broken.")
    return {**corrections, **{name: one.bfloat16().contiguous() for name, one in added.items()}}


@torch.no_grad()
def _teach(teacher: Forced, emphasis: float, clips: Sequence[Any]) -> list[_Lesson]:
    encoded = teacher.encode(clips)
    texts = teacher.transcribe(clips, encoded)
    everything = teacher.logits(encoded, texts, {}).log_softmax(dim=1)
    best, contenders = everything.topk(min(_CONTENDERS, everything.shape[1]))
    sizes = [len(text.tokens) + 1 for text in texts]
    return [_Lesson(*own, emphasis) for own in zip(texts, contenders.split(sizes), best.split(sizes), strict=True)]


def _distance(weight: Tensor, name: str, teachers: Sequence[Checkpoint]) -> float:
    squares = [float((teacher.read_on(name, weight.device) - weight).square().mean()) for teacher in teachers]
    return math.sqrt(sum(squares) / len(squares))


def _in_turn(examples: Sequence[Sequence[_Example]]) -> Iterator[_Example]:
    """One of each teacher's after the other, so that a teacher with more audio does not count for more."""
    generator = np.random.default_rng(0)

    def shuffled(own: Sequence[_Example]) -> Iterator[_Example]:
        while True:
            yield from (own[index] for index in generator.permutation(len(own)))

    return (next(own) for own in cycle(list(map(shuffled, examples))))


def _descend(
    student: Forced,
    weights: Mapping[str, Tensor],
    rates: Mapping[str, float],
    examples: Iterator[_Example],
    steps: int,
    pool: Executor,
) -> None:
    """Changes `weights` in place."""
    groups = [{"params": [weight], "lr": rates[name]} for name, weight in weights.items()]
    optimiser = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda at: min(1, (at + 1) / _WARM_UP) * (1 - at / steps))
    for _ in range(steps):
        shards = [list(islice(examples, STEP_CLIPS // SHARDS)) for _ in range(SHARDS)]
        total = sum(lesson.emphasis * len(lesson.contenders) for shard in shards for _, lesson in shard)
        first, *others = pool.map(partial(_gradients, student, weights, total), shards)
        for weight, gradient, *more in zip(weights.values(), first, *others, strict=True):
            weight.grad = sum(more, gradient)
        optimiser.step()
        schedule.step()


@torch.enable_grad()
def _gradients(
    student: Forced, weights: Mapping[str, Tensor], total: float, shard: Sequence[_Example]
) -> Sequence[Tensor]:
    encoded, lessons = zip(*shard, strict=True)
    leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
    everything = student.logits(encoded, [lesson.text for lesson in lessons], leaves).log_softmax(dim=1)
    own = everything.gather(1, torch.cat([lesson.contenders for lesson in lessons]))
    each = divergence(torch.cat([lesson.log_probabilities for lesson in lessons]), own)
    parts = each.split([len(lesson.contenders) for lesson in lessons])
    loss = torch.stack([part.sum() * lesson.emphasis for part, lesson in zip(parts, lessons, strict=True)]).sum()
    return torch.autograd.grad(loss / total, list(leaves.values()))


def divergence(taught: Tensor, own: Tensor) -> Tensor:
    """For each position, from the log-probabilities of the teacher's contenders. All other tokens count as one more."""

    def with_rest(kept: Tensor) -> Tensor:
        return torch.cat([kept, (1 - kept.exp().sum(dim=1, keepdim=True)).clamp(1e-6).log()], dim=1)

    def between(first: Tensor, second: Tensor) -> Tensor:
        return (first.exp() * (first - second)).sum(dim=1)

    softened = ((one / _TEMPERATURE).log_softmax(dim=1) for one in (taught, own))
    return between(with_rest(taught), with_rest(own)) + _TEMPERATURE**2 * between(*softened)
