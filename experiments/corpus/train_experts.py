"""Train a LoRA expert for each language of CORPUS but the guarded one."""

import argparse
from pathlib import Path

from experiments.corpus.studies import read_study, train_sets, write_study
from experiments.training import Training, train_into

LEARNING_RATE = 1e-3
STEPS = 64
# Dutch has about five times the train data of the others.
MORE_STEPS = {"nl": 120}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--out", type=Path, help="write the experts and a study for them here, not in CORPUS")
    parser.add_argument("--base-model", help="in place of the study's; needs --out")
    parser.add_argument("--steps", type=int, help=f"for each expert (default: {STEPS}; Dutch: {MORE_STEPS['nl']})")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    out = args.out or args.corpus
    in_place = out.resolve() == args.corpus.resolve()
    if args.base_model and in_place:
        parser.error("--base-model needs an --out other than CORPUS")
    study = read_study(args.corpus / "study.yaml")
    base_model = args.base_model or study["base_model"]
    if Path(base_model).exists():
        base_model = str(Path(base_model).resolve())
    models = {}
    for index, (name, clips) in enumerate(train_sets(study).items()):
        models[name] = f"experts/{Path(study['domains'][name]['dev']).parent.name}"
        steps = args.steps or MORE_STEPS.get(name, STEPS)
        train_into(out / models[name], clips, Training(base_model, steps, LEARNING_RATE, args.seed + index))
    if not in_place:
        write_study(out, study | {"base_model": base_model, "models": models})


if __name__ == "__main__":
    main()
