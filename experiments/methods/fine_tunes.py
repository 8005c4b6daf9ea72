"""Full fine-tunes and a jointly trained model for a study of LoRA experts, and studies that compare methods on both.

python -m experiments.methods.fine_tunes STUDY UNSEEN OUT [--jobs N]

OUT gets three studies, all with the unseen languages and with the joint model as a baseline. `full` has the full
fine-tunes, and no guard. `lora` is STUDY. `lora-untuned` is STUDY with hardly any dev, to compare defaults cheaply.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from multiprocessing import get_context
from pathlib import Path

import torch

from evomerge.tensors.device import choose_device
from experiments.corpus.studies import Study, read_study, train_sets, write_study
from experiments.corpus.ten_experts import LEARNING_RATES
from experiments.corpus.train_experts import MORE_STEPS, STEPS
from experiments.training import Training, train_into

_UNSEEN_CLIPS = 32
_TOKEN_DEV = 4
"""Clips of a dev set that decides nothing. Without any, a domain would count as out of domain."""


def train(study: Study, domains: list[str], folder: Path) -> None:
    """Each language is heard about as often as its LoRA expert heard it."""
    if folder.exists():
        return
    sets, steps = train_sets(study), {name: MORE_STEPS.get(name, STEPS) for name in domains}
    passes = {name: steps[name] / len(sets[name]) for name in domains}
    clips = [*chain(*(sets[name] * round(passes[name] / min(passes.values())) for name in domains))]
    total, device = sum(steps.values()), choose_device("auto")
    train_into(folder, clips, Training(study["base_model"], total, LEARNING_RATES["full"], 0, False, device=device))


def unguarded(study: Study, cut: list[str]) -> Study:
    """The guarded domains get no say, as in the papers' tuning. They and the `cut` ones keep only a token dev set."""
    domains = {name: dict(domain) for name, domain in study["domains"].items()}
    for name, domain in domains.items():
        if domain.pop("max_regression", None) is not None:
            domain["weight"] = 0
        if name in cut or domain.get("weight") == 0:
            domain["dev"] = {"path": domain["dev"], "limit": _TOKEN_DEV}
    return study | {"domains": domains}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("unseen", type=Path, help="the output of experiments.corpus.unseen")
    parser.add_argument("out", type=Path)
    parser.add_argument("--jobs", type=int, default=2, help="how many models to train at once")
    args = parser.parse_args()
    study, out = read_study(args.study), args.out.resolve()
    names = list(train_sets(study))
    folders = {name: out / "models" / name for name in ("joint", *names)}
    with ProcessPoolExecutor(args.jobs, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        list(pool.map(train, [study] * len(folders), [names, *([name] for name in names)], folders.values()))

    for test in sorted(args.unseen.resolve().glob("*/test.jsonl")):
        language = test.parent.name
        study["domains"][language] = {"test": {"path": str(test), "limit": _UNSEEN_CLIPS}, "language": language}
    joint, experts = {"joint": str(folders["joint"])}, {name: str(folders[name]) for name in names}
    studies = {
        "full": unguarded(study, cut=[]) | {"models": experts, "baselines": [joint]},
        "lora": study | {"baselines": ["soup", "ties", "regmean", joint]},
        "lora-untuned": unguarded(study, cut=names) | {"baselines": [joint]},
    }
    for name, own in studies.items():
        (out / name).mkdir(exist_ok=True)
        write_study(out / name, own)


if __name__ == "__main__":
    main()
