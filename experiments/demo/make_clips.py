"""Pair the spoken sentences into clips and pass them through the domain's channel: train to WORK, the rest to OUT."""

import argparse
import json
from pathlib import Path

import numpy as np
import soundfile

from experiments.demo.channels import RATE
from experiments.demo.domains import DOMAINS, Domain
from experiments.demo.sentences import SPLIT_SIZES

MAX_SECONDS = 12
PAUSE = np.zeros(RATE // 4)
# Each pass pairs the sentences anew under fresh noise, which costs far less than synthesising more of them.
TRAIN_PASSES = 4
# The demo scores seven models on each of these, and should take about five minutes on two cores.
BUNDLED_CLIPS = 8


def write_split(spoken: dict[str, np.ndarray], domain: Domain, split: str, folder: Path) -> None:
    rng = np.random.default_rng([domain.seed, list(SPLIT_SIZES).index(split)])
    passes = TRAIN_PASSES if split == "train" else 1
    pairs = np.concatenate([rng.permutation(list(spoken)) for _ in range(passes)]).reshape(-1, 2)
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    rows = []
    for index, (first, second) in enumerate(pairs if split == "train" else pairs[:BUNDLED_CLIPS]):
        audio = domain.channel(np.concatenate([PAUSE, spoken[first], PAUSE, spoken[second], PAUSE]), rng)
        text, duration = f"{first} {second}", round(audio.size / RATE, 2)
        if duration >= MAX_SECONDS:
            if split == "train":
                continue
            raise ValueError(f"{text!r} lasts {duration} s; a clip must be under {MAX_SECONDS} s")
        path = f"audio/{split}-{index:02}.opus"
        # Train clips go through Opus too, so that the expert hears the same codec as it is scored on.
        soundfile.write(folder / path, 0.8 * audio / np.abs(audio).max(), RATE, format="OGG", subtype="OPUS")
        rows.append({"audio_filepath": path, "duration": duration, "text": text, "lang": "en", "speaker": domain.voice})
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--domains", nargs="+", choices=DOMAINS, default=list(DOMAINS))
    parser.add_argument("--splits", nargs="+", choices=SPLIT_SIZES, default=list(SPLIT_SIZES))
    args = parser.parse_args()
    for name in args.domains:
        for split in args.splits:
            with np.load(args.work / name / "clean" / f"{split}.npz") as spoken:
                write_split(dict(spoken), DOMAINS[name], split, (args.work if split == "train" else args.out) / name)


if __name__ == "__main__":
    main()
