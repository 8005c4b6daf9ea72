"""Write a study in OUT for a large base model, with parents that differ from it at random, and a few clips a domain.

    python -m experiments.large.parents STUDY OUT --base openai/whisper-large-v3-turbo --parents 6 --rank 16

It shows what a search on that model needs in time, memory and disk. Its error rates mean nothing. The domains are
disjoint parts of STUDY's sets, one for each parent. Without --rank the parents are full fine-tunes.
"""

import argparse
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import torch

from evomerge.checkpoints.loader import ModelLoader
from evomerge.speech.formats import read_data
from experiments.corpus.studies import Study, manifest_row, read_study, write_manifest, write_study
from experiments.large.random_models import save_adapter, save_fine_tune


def domains(study: Study, out: Path, count: int, sizes: dict[str, int]) -> Iterator[tuple[str, dict[str, str]]]:
    sources = list(study["domains"].values())
    for number, source in enumerate(islice(cycle(sources), count)):
        domain = {"language": source["language"]}
        for split, size in sizes.items():
            start = number // len(sources) * size
            clips = read_data(Path(source[split]), source["language"])[start : start + size]
            domain[split] = f"data/{number}-{split}.jsonl"
            write_manifest(out / domain[split], map(manifest_row, clips))
        yield f"p{number}", domain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--base", default="openai/whisper-small", help="(default: %(default)s)")
    parser.add_argument("--parents", type=int, default=3, help="(default: %(default)s)")
    parser.add_argument("--rank", type=int)
    parser.add_argument(
        "--dev", type=int, default=4, help="clips a domain, half for calibration (default: %(default)s)"
    )
    parser.add_argument("--test", type=int, default=1, help="(default: %(default)s)")
    args = parser.parse_args()
    study, base = read_study(args.study), ModelLoader()(args.base)
    own = dict(domains(study, args.out, args.parents, {"dev": args.dev, "test": args.test}))
    for seed, name in enumerate(own):
        torch.manual_seed(seed)
        if args.rank:
            save_adapter(base, args.base, args.rank, args.out / name)
        else:
            save_fine_tune(base, args.out / name)
    models = {name: name for name in own}
    write_study(args.out, {"base_model": args.base, "models": models, "domains": own, "evaluator": study["evaluator"]})


if __name__ == "__main__":
    main()
