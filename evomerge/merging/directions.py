"""Solving regmean once. Its Δ = (Σ wᵢτᵢHᵢ)(Σ Hᵢ)⁻¹ is Σ wᵢDᵢ, with the directions Dᵢ = τᵢHᵢ(Σ Hⱼ)⁻¹.

A merge then costs what task arithmetic does, and needs no Gram matrix. An adapter's τ is BA, so its direction is
B(AHS⁻¹), of its own rank. The models go through their layers side by side, so only one layer's matrices exist.
Those are kept condensed, for an adapter's truncation and for a later search.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from evomerge.calibration.audio import PreparedAudio
from evomerge.calibration.condensed import Condensed
from evomerge.calibration.fitted import Origin
from evomerge.calibration.protocols import LayerInputs, SupportsStreaming
from evomerge.calibration.statistics import (
    Directions,
    Measured,
    Statistics,
    calibrate,
    trace_scale,
    write_directions,
)
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.frozen import is_frozen
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import Evaluator, release
from evomerge.files import hash_values
from evomerge.recipes.blocks import Block
from evomerge.strategies.regmean import RegMean, has_full_rank, is_thin, with_estimate
from evomerge.tensors.engine import TensorEngine
from evomerge.tensors.low_rank import Change, Factors
from evomerge.tensors.products import cross_product, linear
from evomerge.tensors.threads import fixed_order, side_by_side

Resolver = Callable[[str], Checkpoint]


class _Stop(NamedTuple):
    """The weights that share an input, and what it is: as rows, or as a stored Gram matrix."""

    weights: Sequence[str]
    gram: Callable[[], Tensor]
    condensed: Callable[[], Condensed]


_Stream = Iterator[_Stop]


@dataclass(frozen=True)
class Regression:
    """All that a regmean's directions depend on, beside the audio. Its models go by their names in a recipe."""

    base: str
    models: tuple[str, ...]
    """The base may be among them, for the sake of its audio."""

    calibrated: tuple[bool, ...]
    emphases: tuple[float, ...]
    ridge: float
    prior: float

    @classmethod
    def of(cls, block: Block) -> Self | None:
        """None for another method, or if these settings differ from tensor to tensor."""
        if type(block.strategy) is not RegMean or not block.base or "prior" not in block.shared_rules:
            return None
        rules = [block.shared_rules["ridge"][0], block.shared_rules["prior"][0]]
        rules += [own["emphasis"][0] for own in block.model_rules]
        if any(rule.filter or len(set(rule.knots)) > 1 for rule in rules):
            return None
        ridge, prior, *emphases = (float(rule.knots[0]) for rule in rules)
        return cls(block.base, block.models, tuple(map(bool, block.calibrations)), tuple(emphases), ridge, prior)

    def key(self, resolve: Resolver) -> str:
        models = [resolve(name).fingerprint for name in (self.base, *self.models)]
        return hash_values(models, self.calibrated, self.emphases, self.ridge, self.prior)

    def file_key(self, resolve: Resolver, digests: Mapping[str, str], device: str) -> str:
        """`digests` are those of each model's audio, or of the statistics that stand in for it."""
        own = [digests[name] for name in self.models if name in digests]
        return hash_values("directions and inputs", self.key(resolve), own, device)


def check_directions(block: Block, files: Sequence[Statistics], resolve: Resolver) -> None:
    """If a block's statistics are directions, that they are its own."""
    solved = next((file for file in files if file.holds_directions), None)
    if not solved:
        return
    regression = Regression.of(block)
    key = regression and regression.key(resolve)
    if not all(file.holds_directions and file.origin and file.origin.model == key for file in files):
        raise solved.other_origin(
            "other models, or with another `emphasis`, `ridge` or `prior`. It holds directions, with which only "
            "`weight` and `lambda` can change, and a weight of 0 leaves a model out"
        )


def solve_directions(
    regression: Regression,
    resolve: Resolver,
    audio: Mapping[str, PreparedAudio],
    evaluator: Evaluator,
    device: str,
    threads: int,
    path: Path,
    stored: Mapping[str, Statistics] | None = None,
) -> Path:
    """Write the directions. Each model's work is done on one thread, so the bits do not depend on their number.

    `stored` has the Gram matrices of models without audio.
    """
    stored = stored or {}
    heard = [name for name in regression.models if name in audio]
    clips = [clip for name in heard for clip in audio[name].records]
    clips += [clip for file in stored.values() if file.origin for clip in file.origin.clips]
    origin = Origin(model=regression.key(resolve), clips=clips)
    matrices = sum(len(info.shape) > 1 for info in resolve(regression.base).tensors.values())
    path.parent.mkdir(parents=True, exist_ok=True)
    for abandoned in path.parent.glob(".grams*"):  # By a process that was killed.
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=".grams", dir=path.parent, ignore_cleanup_errors=True) as scratch:
        streams = {
            name: _stream(resolve(name), audio[name], evaluator, Path(scratch, f"{index}.safetensors"))
            for index, name in enumerate(heard)
        }
        release(evaluator)
        with side_by_side(threads, device) as pool:
            layers = _Solver(regression, resolve, stored, TensorEngine(device), pool).directions(streams)
            write_directions(layers, matrices * len(regression.models), path, origin)
    return path


def _stream(model: Checkpoint, audio: PreparedAudio, evaluator: Evaluator, scratch: Path) -> _Stream:
    """An evaluator that cannot stream has its Gram matrices stored until the directions are."""
    if not isinstance(evaluator, SupportsStreaming):
        stored = Statistics(calibrate(model, audio, evaluator, scratch))
        return (_stored_stop(stored, weight) for weight in sorted(stored.weights))
    evaluator.load(model)
    with fixed_order():
        stops = evaluator.layer_stream(model, audio.clips)
    return map(_deferred, stops)  # A generator would hold the last rows while it waits.


def _deferred(stop: LayerInputs) -> _Stop:
    return _Stop(stop.weights, partial(_gram, stop.rows), lambda: Condensed.of_inputs(_finite(stop.rows, stop.weights)))


def _stored_stop(file: Statistics, weight: str) -> _Stop:
    gram = cache(partial(file.read, weight))  # One that is stored condensed is multiplied out.
    return _Stop([weight], gram, lambda: Condensed.of(gram()))


def _finite(rows: Tensor, weights: Sequence[str]) -> Tensor:
    if not TensorEngine().is_finite(rows):
        raise _broken(weights[0])
    return rows


def _gram(rows: Tensor) -> Tensor:
    gram = cross_product(rows, rows)
    return gram.mul_(trace_scale(gram))


class _Term(NamedTuple):
    """One model's part in one weight's system: H, and τH."""

    gram: Tensor
    response: Change


class _Part(NamedTuple):
    """What one model brings to a stop."""

    weights: Sequence[str]
    terms: Mapping[str, _Term]
    measured: Sequence[Measured]


class _Solver:
    """Takes the models through their layers, and solves each linear one."""

    def __init__(
        self,
        regression: Regression,
        resolve: Resolver,
        stored: Mapping[str, Statistics],
        engine: TensorEngine,
        pool: Executor,
    ) -> None:
        self._regression = regression
        self._stored = stored
        self._base = resolve(regression.base)
        self._models = {name: resolve(name) for name in regression.models}
        self._emphases = dict(zip(regression.models, regression.emphases, strict=True))
        self._count = len(self._models.keys() - {regression.base})
        self._engine = engine
        self._pool = pool
        self._is_merged = cache(self._is_changed)

    def directions(self, streams: Mapping[str, _Stream]) -> Iterator[Directions | Measured]:
        silent = [name for name in self._models if name not in streams]
        while True:
            systems: dict[str, Tensor] = {}
            responses: dict[str, dict[str, Change]] = {}
            for name, part in zip(streams, self._pool.map(self._advance, streams, streams.values()), strict=True):
                if part is None:
                    return
                _add(name, part.terms, systems, responses)
                weights = part.weights
                yield from part.measured
            for name, part in zip(silent, self._pool.map(partial(self._recall, weights), silent), strict=True):
                _add(name, part.terms, systems, responses)
                yield from part.measured
            for weight, system in systems.items():
                if any(one is not None for one in responses[weight].values()):
                    own = [responses[weight][name] for name in self._models]
                    yield Directions(weight, self._solved(weight, system, own))

    @torch.inference_mode()
    def _advance(self, name: str, stream: _Stream) -> _Part | None:
        stop = next(stream, None)
        return stop and self._part(name, stop)

    @torch.inference_mode()
    def _recall(self, weights: Sequence[str], name: str) -> _Part:
        """For a model without audio."""
        file = self._stored.get(name)
        if file and weights[0] in file:
            return self._part(name, _stored_stop(file, weights[0])._replace(weights=weights))
        return _Part(weights, self._terms(list(filter(self._is_merged, weights)), name), [])

    def _part(self, name: str, stop: _Stop) -> _Part:
        """Even a frozen layer's inputs are kept, since a later model may change it."""
        merged = list(filter(self._is_merged, stop.weights))
        terms = self._terms(merged, name, self._engine.widen(stop.gram())) if merged else {}
        place = self._regression.models.index(name)
        return _Part(stop.weights, terms, [Measured(stop.weights, place, stop.condensed())])

    def _is_changed(self, weight: str) -> bool:
        """Whether all the models have it in one shape, and some have changed it."""
        models = [self._base, *self._models.values()]
        if not all(weight in model.tensors for model in models):
            return False
        is_alike = len({model.info(weight).shape for model in models}) == 1
        return is_alike and not all(is_frozen(weight, model, self._base) for model in models)

    @torch.inference_mode()
    def _terms(self, weights: Sequence[str], name: str, measured: Tensor | None = None) -> dict[str, _Term]:
        regression, terms = self._regression, {}
        for weight in weights:
            tau = self._task_vector(self._models[name], weight)
            if isinstance(tau, Tensor) and regression.prior and has_full_rank(tau):
                gram = with_estimate(tau, measured, regression.prior, self._count)
            elif measured is None:
                gram = torch.eye(self._base.info(weight).shape[1], device=self._engine.device)
            else:
                gram = measured.clone()
            if name != regression.base:
                gram.diagonal().add_(regression.ridge / self._count)
            gram *= self._emphases[name]
            terms[weight] = _Term(gram, _times(tau, partial(linear, weight=gram)))
        return terms

    def _task_vector(self, model: Checkpoint, weight: str) -> Change:
        widen, origin = self._engine.widen, self._base.identity(weight)
        if model.identity(weight) == origin:
            return None
        change = model.low_rank(weight)
        if change and change.origin.identity(weight) == origin and is_thin(Factors(change.up, change.down)):
            return Factors(widen(change.up).float() * change.scale, widen(change.down).float())
        tau = (widen(model.read(weight)) - widen(self._base.read(weight))).float().flatten(1)
        if not self._engine.is_finite(tau):
            raise _broken(weight)
        return tau if tau.any() else None

    @torch.inference_mode()
    def _solved(self, weight: str, system: Tensor, responses: Sequence[Change]) -> list[Change]:
        """The system is factored in float64. The factor's condition is the root of its own, so float32 holds it."""
        if not self._engine.is_finite(system):
            raise _broken(weight)
        factor, failed = torch.linalg.cholesky_ex(system)
        factor = None if failed else factor.float()

        def divide(rows: Tensor) -> Tensor:
            if factor is None:
                return self._engine.solve(rows.double(), system).bfloat16()
            return torch.cholesky_solve(rows.T, factor).T.bfloat16()

        return list(self._pool.map(partial(_times, rule=divide), responses))


@torch.inference_mode()
def _add(
    name: str, terms: Mapping[str, _Term], systems: dict[str, Tensor], responses: dict[str, dict[str, Change]]
) -> None:
    for weight, term in terms.items():
        systems[weight] = systems[weight].add_(term.gram) if weight in systems else term.gram.double()
        responses.setdefault(weight, {})[name] = term.response


@torch.inference_mode()
def _times(change: Change, rule: Callable[[Tensor], Tensor]) -> Change:
    """Multiplied from the right, which for factors concerns the second alone."""
    if isinstance(change, Factors):
        return Factors(change.up, rule(change.down))
    return None if change is None else rule(change)


def _broken(weight: str) -> InputError:
    return InputError(f"calibration meets NaN or infinity at {weight}. Use checkpoints that are not broken.")
