"""What can be said of a study before it runs: warnings about its data, and estimates of its time and memory."""

import math
import os
import time
from collections.abc import Sequence

from evomerge.building.costs import Estimate
from evomerge.evaluation.pieces import transcribe
from evomerge.searching.budget import DEFAULT_TRIALS
from evomerge.study.domains import SetReport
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


def search_costs(study: LoadedStudy) -> list[Estimate]:
    """Decodes a few dev clips with the reference model."""
    pace, options = _seconds_per_utterance(study), study.options
    dev, test = (sum(map(len, study.data[split].values())) for split in ("dev", "test"))
    basis = f"{pace:.2f} s a clip, timed here"
    first = (0.7 * pace * dev, 2.5 * pace * dev)  # Calibration, and the base's race, come on top of trial 0.
    trials = options.trials or (math.inf if options.minutes else DEFAULT_TRIALS)
    limit = 60 * (options.minutes or math.inf)
    # Finalists and the refit take up to four more passes over dev. Trial 0 is scored whatever the limit.
    low, high = (
        max(start, min(limit, start + pace * (trials * min(cost, dev) + passes * dev)))
        for start, cost, passes in zip(first, _TRIAL_UTTERANCES, (0, 4), strict=True)
    )
    final = pace * (len(study.baseline_recipes) * (dev + test) + test)

    model = 4 * sum(math.prod(info.shape) for info in study.checkpoints[BASE].tensors.values())
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    workers = options.workers or Machine(os.cpu_count() or 1, installed / 2, model).usual or 1
    mapped = sum(file.stat().st_size for file in {f for one in study.checkpoints.values() for f in one.files})
    memory = _DRIVER_BYTES + mapped + workers * (_WORKER_BYTES + _WORKER_COPIES * model)
    return [
        Estimate("time to a first result", *first, "seconds", basis),
        Estimate("time to fix the winner", low, high, "seconds", "the same, and the study's limits"),
        Estimate("final scoring, on top", 0.5 * final, 1.3 * final, "seconds", "the same, with nothing cached"),
        Estimate("memory", 0.8 * memory, 1.4 * memory, "bytes", f"the model's size, and {workers} CPU workers"),
    ]


def _seconds_per_utterance(study: LoadedStudy) -> float:
    evaluator = study.evaluator
    clips = [(data, index) for data in study.data["dev"].values() for index in range(len(data))]
    count = min(len(clips), _TIMED_CLIPS)
    prepared = [data.prepare(index) for data, index in (clips[n * len(clips) // count] for n in range(count))]
    evaluator.load(study.reference)
    started = time.perf_counter()
    transcribe(evaluator, prepared)
    return (time.perf_counter() - started) / count
