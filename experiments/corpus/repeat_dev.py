"""Write a study with several times the dev data of another, in OUT: each clip as it is, then under added noise."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from evomerge.speech.audio import read_audio
from evomerge.speech.formats import read_data
from evomerge.speech.utterance import Utterance
from experiments.corpus.recordings import RATE
from experiments.corpus.studies import manifest_row, read_study, write_manifest, write_study

SNR_DB = (20, 40)
LONGEST = 30


def noisy(speech: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    mixed = speech + rng.standard_normal(speech.size) * speech.std() * 10 ** (-rng.uniform(*SNR_DB) / 20)
    return mixed / max(1.0, np.abs(mixed).max())


def repeated(clips: list[Utterance], times: int, folder: Path, rng: np.random.Generator) -> Iterator[dict[str, Any]]:
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    for index, clip in enumerate(clips):
        yield manifest_row(clip)
        speech = read_audio(clip, RATE)
        for copy in range(1, times):
            path = Path("audio", f"{index:04}-{copy}.flac")
            soundfile.write(folder / path, noisy(speech, rng), RATE)
            yield manifest_row(replace(clip, offset=0.0, duration=None)) | {"audio_filepath": str(path)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--times", type=int, default=10, help="(default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.times < 1:
        parser.error("--times must be at least 1")
    if (args.out / "study.yaml").resolve() == args.study.resolve():
        parser.error("OUT/study.yaml would replace STUDY; choose another OUT")
    study = read_study(args.study)
    rng = np.random.default_rng(args.seed)
    for name, domain in study["domains"].items():
        if domain.get("dev"):
            clips = read_data(Path(domain["dev"]))
            domain["dev"] = f"{name}-x{args.times}/dev.jsonl"
            manifest = args.out / domain["dev"]
            write_manifest(manifest, repeated(clips, args.times, manifest.parent, rng))
    write_study(args.out, study)


if __name__ == "__main__":
    main()
