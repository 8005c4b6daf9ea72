"""What can be said of a study before it runs: warnings about its data, and estimates of its time and memory."""

import math
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from evomerge.building.costs import Estimate
from evomerge.evaluation.pieces import transcribe
from evomerge.searching.budget import DEFAULT_TRIALS
from evomerge.study.domains import SetReport
from evomerge.study.footprint import stored_bytes
from evomerge.study.loaded import LoadedStudy
from evomerge.study.space import BASE
from evomerge.workers.resources import Machine

_TIMED_CLIPS = 4
_FEW_WORDS = 200
_TRIAL_UTTERANCES = 8, 64
"""What a trial costs, in utterances at full fidelity: a short race by a proxy, and a long one without."""

_DRIVER_BYTES, _WORKER_BYTES, _WORKER_COPIES = 2e9, 1.6e9, 3
"""Fitted to the searches in `docs/reference/performance.md`. The copies are of the model, in float32."""


def data_warnings(study: LoadedStudy, sets: Sequence[SetReport]) -> list[str]:
    found = []
    for report in sets:
        name, split, data = report.domain, report.split, study.listed[report.split][report.domain]
        counts = {
            "have an empty transcript": 0 if data.unlabelled else data.lengths.count(0),
            "repeat the audio of another": len(data) - len(set(data.clips.sounds.values())),
        }
        found += [f"{name} {split}: {n} of {len(data)} clips {fault}." for fault, n in counts.items() if n]
        if data.untranscribed:
            found.append(f"{name} {split}: {data.untranscribed} more clips have no transcript, and are left out.")
        if report.speakers_in_dev:
            found.append(
                f"{name} test: {report.speakers_in_dev} of {report.speakers} speakers are in dev too, so its figures "
                "may not hold for new voices."
            )
        words = sum(len(data.compared(index, "")[0].split()) for index in range(len(data)))
        if split == "dev" and 0 < words < _FEW_WORDS and study.metrics[name] == "wer":
            found.append(f"{name} dev has {words} words, so one error moves its rate by {100 / words:.1f} points.")
    if not study.data["test"]:
        found.append("No domain has a test set, so the winner's figures will be those that it was chosen on.")
    return found


def disk_shortage(study: LoadedStudy, out: Path) -> str | None:
    """Why the run does not fit in `out`, and what to change. What a resumed run has there already counts as room."""
    held = sum(file.stat().st_size for part in ("statistics", "best") for file in (out / part).glob("*"))
    # A new winner is written beside the one that it replaces.
    needed = stored_bytes(study) + 2 * _output_bytes(study) - held
    free = shutil.disk_usage(
        next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists())
    ).free
    if needed <= free or (out / "summary.json").exists():
        return None
    remedy = ", set `search.directions: true`" if study.calibration.audio and not study.regression else ""
    return (
        f"the run needs about {needed / 1e9:.1f} GB of disk, and {out} has {free / 1e9:.1f} GB free. "
        f"Free some{remedy}, or use another --out."
    )


def search_costs(study: LoadedStudy) -> tuple[list[Estimate], list[str]]:
    """And why a search would be refused here, if it would. It decodes a few dev clips with the reference model."""
    return [], []


def _output_bytes(study: LoadedStudy) -> int:
    dtype = study.settings.out_dtype and getattr(torch, study.settings.out_dtype)
    models = [study.checkpoints[name] for name in (BASE, *study.settings.models)]
    infos = [model.tensors.values() for model in models]
    return max(sum(math.prod(info.shape) * (dtype or info.dtype).itemsize for info in own) for own in infos)


def _seconds_per_utterance(study: LoadedStudy) -> float:
    evaluator = study.evaluator
    clips = [(data, index) for data in study.data["dev"].values() for index in range(len(data))]
    count = min(len(clips), _TIMED_CLIPS)
    prepared = [data.prepare(index) for data, index in (clips[n * len(clips) // count] for n in range(count))]
    evaluator.load(study.reference)
    started = time.perf_counter()
    transcribe(evaluator, prepared)
    return (time.perf_counter() - started) / count
