"""Keeping apart the clips that a merge is fitted to, those that it is chosen on, and those that it is tested on."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from evomerge.config.documents import blame
from evomerge.errors import InputError
from evomerge.evaluation.speech_set import SpeechSet
from evomerge.speech.clips import Clips
from evomerge.speech.overlap import shared
from evomerge.study.domains import Data, Domain, in_dev


@dataclass(frozen=True)
class FittedAudio:
    """The audio of calibration and the refit: open clips, and the digests of those that stored statistics record."""

    clips: Sequence[Clips]
    digests: Collection[str]

    def among(self, data: SpeechSet) -> set[int]:
        found = shared(data.clips, self.clips)
        if self.digests:
            found |= {index for index in range(len(data)) if data.clips.digest(index) in self.digests}
        data.clips.refuse_faults()
        return found


@dataclass(frozen=True)
class HeldOut:
    """The data that is scored, how many clips each set has lost, and the notes that say so."""

    data: Data
    left_out: dict[str, int]
    notes: list[str]


def hold_out(data: Data, fitted: FittedAudio, domains: Mapping[str, Domain], file: Path) -> HeldOut:
    """Dev loses the clips that the merge is fitted to. Test loses those, and the clips of dev."""
    dev: dict[str, SpeechSet] = {}
    test: dict[str, SpeechSet] = {}
    for name, whole in data["dev"].items():
        dev[name] = whole.without(fitted.among(whole))
        if not dev[name].utterances or dev[name].wordless != whole.wordless:
            with blame(file, "domains", name, domains[name].key_of("dev")):
                raise InputError(
                    "calibration uses all of its speech, so none is left to score. Calibrate on other audio."
                )
    for name, whole in data["test"].items():
        used = fitted.among(whole) | in_dev(whole, data)
        test[name] = whole.without(used)
        if 2 * len(used) > len(whole) or test[name].wordless != whole.wordless:
            with blame(file, "domains", name, domains[name].key_of("test")):
                raise InputError(
                    f"{len(used)} of its {len(whole)} clips are in a dev set or in calibration audio, so the merge "
                    "would be tuned on it. Use other clips."
                )
    scored: Data = {"dev": dev, "test": test}
    counts = {f"{name} {s}": len(whole) - len(scored[s][name]) for s in data for name, whole in data[s].items()}
    notes = []
    if lost := _losses(data["dev"], dev):
        notes.append(
            f"Dev clips that calibration or the refit uses are left out of the dev figures: {lost}. "
            "To score all of dev, give each domain other audio as `train`."
        )
    if lost := _losses(data["test"], test):
        notes.append(f"Test clips that are in a dev set or in calibration audio are left out of test: {lost}.")
    return HeldOut(scored, {name: count for name, count in counts.items() if count}, notes)


def score_on_all(data: Data, fitted: FittedAudio) -> HeldOut:
    """For a run that began before dev was held out. Its stored scores are of whole sets."""
    counts = {
        "dev clips were used by calibration or the refit": sum(len(fitted.among(one)) for one in data["dev"].values()),
        "test clips are in a dev set": sum(len(in_dev(one, data)) for one in data["test"].values()),
    }
    notes = [
        f"{count} {fault}, which flatters the winner. This run goes on as it began. A new one leaves them out."
        for fault, count in counts.items()
        if count
    ]
    return HeldOut(data, {}, notes)


def _losses(wholes: Mapping[str, SpeechSet], parts: Mapping[str, SpeechSet]) -> str:
    sizes = {name: (len(whole) - len(parts[name]), len(whole)) for name, whole in wholes.items()}
    return ", ".join(f"{lost} of {size} in {name}" for name, (lost, size) in sizes.items() if lost)
