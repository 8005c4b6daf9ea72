"""Build four domains of real speech from Debian's packages, and their study file, in OUT."""

import argparse
import random
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import soundfile

from experiments.corpus.recordings import RATE, Recording, dialogue, prompt_packages, prompts, unpack
from experiments.corpus.studies import write_manifest, write_study

DOMAINS = {
    "fr": ("fr-prompts", prompts),
    "it": ("it-prompts", prompts),
    "nl": ("nl-dialogue", dialogue),
    "en": ("en-prompts", prompts),
}
PACKAGES = [*prompt_packages(("en", "fr", "it")), "fillets-ng-data", "fillets-ng-data-nl"]
GUARD = "en"
MOST_CLIPS = {"dev": 64, "test": 64, "train": 560}
MIN_SECONDS, MAX_SECONDS = 0.5, 9
# Brackets hold notes such as "(beep)", and the other signs are not said as they are written.
NOT_VERBATIM = re.compile(r"[][()<>*#%\\]")


def usable(recordings: Iterable[Recording]) -> list[Recording]:
    """One recording for each sentence, so that no sentence can be in two splits."""
    by_words: dict[tuple[str, ...], Recording] = {}
    for recording in recordings:
        if len(recording.text.split()) > 1 and not NOT_VERBATIM.search(recording.text) and recording.file.is_file():
            by_words.setdefault(tuple(re.findall(r"\w+", recording.text.lower())), recording)
    return list(by_words.values())


def write_clips(recordings: Iterable[Recording], language: str, folder: Path) -> Iterator[dict[str, Any]]:
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    for recording in recordings:
        audio = recording.decode()
        path, duration = f"audio/{recording.name}.opus", round(audio.size / RATE, 2)
        if MIN_SECONDS <= duration < MAX_SECONDS:
            soundfile.write(folder / path, audio, RATE, format="OGG", subtype="OPUS")
            yield {
                "audio_filepath": path,
                "duration": duration,
                "text": recording.text,
                "lang": language,
                "speaker": recording.speaker,
            }


def study() -> dict[str, Any]:
    domains: dict[str, dict[str, Any]] = {
        language: {**{split: f"{name}/{split}.jsonl" for split in MOST_CLIPS}, "language": language}
        for language, (name, _) in DOMAINS.items()
    }
    domains[GUARD]["max_regression"] = 0.01
    return {
        "base_model": "openai/whisper-tiny",
        "models": {language: f"experts/{name}" for language, (name, _) in DOMAINS.items() if language != GUARD},
        "domains": domains,
        "evaluator": {"normalizer": "plain", "max_new_tokens": 96},
        "search": {"minutes": 10, "seed": 0},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="for the splits")
    args = parser.parse_args()
    if missing := [program for program in ("apt-get", "dpkg-deb", "ffmpeg") if not shutil.which(program)]:
        parser.error(f"install {' and '.join(missing)} first")
    with tempfile.TemporaryDirectory() as packages:
        share = unpack(Path(packages), PACKAGES)
        for language, (name, source) in DOMAINS.items():
            recordings = usable(source(share, language))
            random.Random(f"{args.seed} {name}").shuffle(recordings)
            clips = write_clips(recordings, language, args.out / name)
            for split, most in MOST_CLIPS.items():
                rows = list(islice(clips, most))
                write_manifest(args.out / name / f"{split}.jsonl", rows)
                print(f"{name} {split}: {len(rows)} clips", flush=True)
    write_study(args.out, study())


if __name__ == "__main__":
    main()
