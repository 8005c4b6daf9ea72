"""Warnings about a study's data, which `check` gives before it runs."""

from collections.abc import Sequence

from evomerge.study.domains import SetReport
from evomerge.study.loaded import LoadedStudy

_FEW_WORDS = 200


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
