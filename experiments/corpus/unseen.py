"""Build test sets in two languages that no expert is trained on, from Debian's packages, in OUT."""

import argparse
import random
import tempfile
from itertools import islice
from pathlib import Path

from experiments.corpus.build import MOST_CLIPS, usable, write_clips
from experiments.corpus.recordings import prompt_packages, prompts, unpack
from experiments.corpus.studies import write_manifest

LANGUAGES = ("es", "ru")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as packages:
        share = unpack(Path(packages), prompt_packages(LANGUAGES))
        for language in LANGUAGES:
            recordings, folder = usable(prompts(share, language)), args.out / language
            random.Random(language).shuffle(recordings)
            write_manifest(folder / "test.jsonl", islice(write_clips(recordings, language, folder), MOST_CLIPS["test"]))


if __name__ == "__main__":
    main()
