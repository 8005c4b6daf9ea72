"""Train ten experts of mixed kinds on parts of a study's train sets, and write a study for them, in OUT."""

import argparse
import random
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import torch

from evomerge.speech.utterance import Utterance
from experiments.corpus.studies import manifest_row, read_study, train_sets, write_manifest, write_study
from experiments.training import Training, train_into

# Dealt to the domains in turn, so that each of three gets a LoRA expert and then a full fine-tune.
KINDS = ["lora"] * 3 + ["full"] * 3 + ["lora"] * 2 + ["harmful"] * 2
LEARNING_RATES = {"lora": 1e-3, "full": 3e-5, "harmful": 1e-3}
STEPS = 32


def deal(sets: dict[str, list[Utterance]], seed: int) -> Iterator[tuple[str, str, list[Utterance]]]:
    """The name, kind and clips of each expert. No two share a clip, and the largest sets get the most experts."""
    domains = sorted(sets, key=lambda domain: -len(sets[domain]))
    for turn, domain in enumerate(domains):
        clips = random.Random(f"{seed} {domain}").sample(sets[domain], len(sets[domain]))
        kinds = KINDS[turn :: len(domains)]
        for index, kind in enumerate(kinds):
            part = clips[index :: len(kinds)]
            yield f"{domain}-{index + 1}-{kind}", kind, mislabelled(part) if kind == "harmful" else part


def mislabelled(clips: list[Utterance]) -> list[Utterance]:
    """Each clip with the transcript of the one before it."""
    return [replace(clip, text=clips[index - 1].text) for index, clip in enumerate(clips)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path, help="with a train.jsonl beside each dev manifest")
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=STEPS, help="for each expert (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if (args.out / "study.yaml").resolve() == args.study.resolve():
        parser.error("OUT/study.yaml would replace STUDY; choose another OUT")
    study = read_study(args.study)
    experts = list(deal(train_sets(study), args.seed))
    if starved := [name for name, _, clips in experts if len(clips) < 2]:
        parser.error(f"the train sets leave fewer than two clips for {', '.join(starved)}")
    models, jobs = {}, []
    for index, (name, kind, clips) in enumerate(experts):
        models[name] = {"path": f"experts/{name}", "calibration": f"parts/{name}.jsonl"}
        write_manifest(args.out / models[name]["calibration"], map(manifest_row, clips))
        settings = Training(study["base_model"], args.steps, LEARNING_RATES[kind], args.seed + index, kind != "full")
        jobs.append((args.out / models[name]["path"], clips, settings))
    # An expert on each core is faster than all cores on one, and its weights do not depend on how many there are.
    with ProcessPoolExecutor(None, get_context("spawn"), torch.set_num_threads, (1,)) as cores:
        list(cores.map(train_into, *zip(*jobs, strict=True)))
    write_study(args.out, study | {"models": models, "search": {"minutes": 30}})


if __name__ == "__main__":
    main()
