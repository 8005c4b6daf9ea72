"""Write a study in OUT for a larger base model, with briefly trained experts and a few clips of each set.

It shows what a search on that model needs in time and memory. Its error rates mean little.
"""

import argparse
from pathlib import Path

from evomerge.speech.formats import read_data
from experiments.corpus.studies import manifest_row, read_study, train_sets, write_manifest, write_study
from experiments.training import Training, train_into

LEARNING_RATE = 1e-3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path, help="with a train.jsonl beside each dev manifest")
    parser.add_argument("out", type=Path)
    parser.add_argument("--base", default="openai/whisper-small", help="(default: %(default)s)")
    parser.add_argument("--steps", type=int, default=2, help="for each expert (default: %(default)s)")
    parser.add_argument("--clips", type=int, default=4, help="in each set (default: %(default)s)")
    args = parser.parse_args()
    if (args.out / "study.yaml").resolve() == args.study.resolve():
        parser.error("OUT/study.yaml would replace STUDY; choose another OUT")
    study, models = read_study(args.study), {}
    for seed, (name, clips) in enumerate(train_sets(study).items()):
        models[name] = f"experts/{name}"
        train_into(args.out / models[name], clips, Training(args.base, args.steps, LEARNING_RATE, seed))
    for name, domain in study["domains"].items():
        for split in domain.keys() & {"dev", "test"}:
            clips = read_data(Path(domain[split]), domain.get("language"))[: args.clips]
            domain[split] = f"{name}/{split}.jsonl"
            write_manifest(args.out / domain[split], map(manifest_row, clips))
    write_study(args.out, study | {"base_model": args.base, "models": models, "search": {"trials": 12, "sample": 16}})


if __name__ == "__main__":
    main()
