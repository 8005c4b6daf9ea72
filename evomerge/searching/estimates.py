"""What a search will take of time, memory and disk, and whether it fits this machine.

Work is counted in clips decoded at full fidelity, of which a few are timed. The constants are rough, and
`docs/reference/performance.md` says how far off they were.
"""

import math
import os
import shutil
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from evomerge.building.costs import Estimate
from evomerge.calibration.statistics import linear_shapes
from evomerge.evaluation.evaluator import SupportsProxies
from evomerge.evaluation.pieces import transcribe_within_memory
from evomerge.scoring.workspace import worker_config
from evomerge.searching.budget import DEFAULT_TRIALS
from evomerge.searching.final_scoring import plan
from evomerge.searching.samplers.sampler import POPULATION
from evomerge.searching.schedule import PATIENCE
from evomerge.study.footprint import scratch_bytes, stored_bytes
from evomerge.study.loaded import LoadedStudy
from evomerge.study.space import BASE
from evomerge.tensors.device import free_bytes
from evomerge.workers.resources import Machine

_TIMED_CLIPS, _TIMED_SECONDS = 8, 20
_START_SECONDS = 30
_DRIVER_BYTES = 1e9
"""With Ray's own processes."""

_MARGIN = 0.25
"""Of an estimate, how far its range reaches to either side."""

_PER_GRAM_CLIP = 1.5
_PER_STREAM, _PER_WINDOW, _PER_FULL_PARENT = 4.0, 3.0, 8.0
"""For directions: each model with audio, each 30 seconds of that, and each parent that is no adapter."""

_PER_BUILD, _PER_BUILT_PARENT, _PER_SCREENED_CLIP = 1.0, 0.3, 0.2


class _Work(NamedTuple):
    """In clips at full fidelity."""

    first: float
    """Until trial 0 and the base have been scored."""

    rest: float


def search_costs(study: LoadedStudy) -> tuple[list[Estimate], list[str]]:
    """And why a search would be refused here, if it would. The times are left out if the model does not fit."""
    machine = worker_config(study).machine(torch.get_num_threads(), free_bytes("cpu"), torch.cuda.device_count() or 1)
    workers = max(1, min(study.options.workers or machine.usual, machine.most))
    basis = f"the model's shape, and {workers} worker{'s' * (workers > 1)}"
    sizes = [_around("memory", _DRIVER_BYTES + machine.host_bytes(workers), "bytes", basis)]
    if machine.gpus:
        least = machine.gpu_bytes(math.ceil(workers / machine.gpus))
        sizes.append(Estimate("GPU memory", least, machine.gpu_memory, "bytes", "the same; batches grow with the room"))
    sizes.append(
        _around("disk", stored_bytes(study) + _output_bytes(study), "bytes", "statistics, the refit and best/")
    )
    is_for_here = not os.environ.get("RAY_ADDRESS")
    faults = [f"the search does not fit this machine: {machine.shortage}."] if machine.shortage and is_for_here else []
    times = [] if machine.shortage else _times(study, machine, workers)
    return [*times, *sizes], [*faults, *filter(None, [disk_shortage(study, Path.cwd() / "runs")])]


def disk_shortage(study: LoadedStudy, out: Path) -> str | None:
    """Why the run does not fit in `out`, and what to change. What a resumed run has there already counts as room."""
    held = sum(file.stat().st_size for part in ("statistics", "best") for file in (out / part).glob("*"))
    # A new winner is written beside the one that it replaces.
    needed = stored_bytes(study) + max(scratch_bytes(study), 2 * _output_bytes(study)) - held
    nearest = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists())
    free = shutil.disk_usage(nearest).free
    if needed <= free or (out / "summary.json").exists():
        return None
    remedy = ", set `search.directions: true`" if study.calibration.audio and not study.regression else ""
    return (
        f"the run needs about {needed / 1e9:.1f} GB of disk, and {out} has {free / 1e9:.1f} GB free. "
        f"Free some{remedy}, or use another --out."
    )


def _times(study: LoadedStudy, machine: Machine, workers: int) -> list[Estimate]:
    pace = _seconds_per_utterance(study)
    work = _work(study, machine.share(workers).lanes)
    first = _START_SECONDS + pace * work.first
    # Trial 0 is scored whatever the limit.
    whole = max(first, min(60 * (study.options.minutes or math.inf), first + pace * work.rest))
    final = pace * sum(one.utterances + _PER_BUILD for one in plan(study, whole, pace)[0])
    return [
        _around("time to a first result", first, "seconds", f"{pace:.2f} s a clip, timed here"),
        _around(
            "time to fix the winner", whole, "seconds", "the same, the study's limits, and no gain after the refit"
        ),
        _around("final scoring, on top", final, "seconds", "the same, with nothing cached"),
    ]


def _work(study: LoadedStudy, lanes: int) -> _Work:
    options, calibration, parents = study.options, study.calibration, list(study.settings.models)
    dev = sum(map(len, study.data["dev"].values()))
    full = sum(not any(map(study.checkpoints[name].low_rank, linear_shapes(study.reference))) for name in parents)
    if study.regression and calibration.audio:
        windows = sum(audio.seconds for audio in calibration.audio.values()) / 30
        calibrating = _PER_STREAM * len(calibration.audio) + _PER_WINDOW * windows + _PER_FULL_PARENT * full
    else:
        calibrating = _PER_GRAM_CLIP * sum(len(audio.clips) for audio in calibration.audio.values())
    unhurried = min(DEFAULT_TRIALS, len(study.starts) + len(parents) + PATIENCE * (POPULATION + 1))
    has_proxies = options.screening == "auto" and isinstance(study.evaluator, SupportsProxies)
    raced = min(dev, 2 * options.sample) * (_PER_SCREENED_CLIP if has_proxies else 1)
    trial = _PER_BUILD + _PER_BUILT_PARENT * full + raced
    refit = calibration.refit_cost(study.space.recipe(study.starts[0].point), lanes)
    base = min(dev, 4 * options.sample)
    return _Work(
        calibrating + dev + base + 3 * trial, ((options.trials or unhurried) - 1) * trial + refit + dev * bool(refit)
    )


def _around(what: str, middle: float, unit: str, basis: str) -> Estimate:
    return Estimate(what, middle * (1 - _MARGIN), middle * (1 + _MARGIN), unit, basis)


def _output_bytes(study: LoadedStudy) -> int:
    dtype = study.settings.out_dtype and getattr(torch, study.settings.out_dtype)
    infos = [study.checkpoints[name].tensors.values() for name in (BASE, *study.settings.models)]
    return max(sum(math.prod(info.shape) * (dtype or info.dtype).itemsize for info in own) for own in infos)


def _seconds_per_utterance(study: LoadedStudy) -> float:
    """The first clip pays for warming up, and tells how many more there is time for."""
    evaluator = study.evaluator
    clips = [(data, index) for data in study.data["dev"].values() for index in range(len(data))]
    count = min(len(clips), _TIMED_CLIPS + 1)
    first, *others = (data.prepare(index) for data, index in (clips[n * len(clips) // count] for n in range(count)))
    evaluator.load(study.reference)

    def timed(prepared: list[Any]) -> float:
        started = time.perf_counter()
        transcribe_within_memory(evaluator, prepared)
        return (time.perf_counter() - started) / len(prepared)

    cold = timed([first])
    return timed(others[: max(1, int(_TIMED_SECONDS / cold))]) if others else cold
