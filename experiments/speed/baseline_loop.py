"""The benchmark's baseline: the loop that a user would write with Optuna's CMA-ES, mergekit, `generate` and jiwer.

    python baseline_loop.py replay STUDY replay.json                       # the loop's path, scored by evomerge
    python baseline_loop.py price STUDY price.json --replay replay.json    # what a trial of the real loop costs

The loop reaches trial n (from 0) after n + 1 times the price. Only `price` needs requirements.txt.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import baseline_space as space
import optuna
import torch

from evomerge.evaluation.counts import Scored, pool
from evomerge.evaluation.evaluator import in_batches
from evomerge.files import read_json, write_json
from evomerge.recipes.recipe import Recipe
from evomerge.study.loaded import LoadedStudy

SEED = 0
GUARD_PENALTY = 2.0

Clip = tuple[str, str, int]
"""A split, a domain and an index."""

Drafts = dict[Clip, tuple[int, ...]]
Scorer = Callable[[space.Parameters | None, str, Drafts], tuple[dict[str, float], Drafts]]
"""From parameters (None for the base model), a split and drafts to each domain's rate and the tokens."""


@cache
def open_problem(study: Path) -> LoadedStudy:
    return LoadedStudy(study, {})


@cache
def prepare(study: Path, clip: Clip) -> Any:
    split, domain, index = clip
    return open_problem(study).data[split][domain].prepare(index)


def score_share(study: Path, parameters: space.Parameters | None, drafts: Drafts) -> dict[Clip, Scored]:
    """One worker's part of a trial: the clips that `drafts` names."""
    torch.set_num_threads(1)
    loaded = open_problem(study)
    recipe = loaded.baseline_recipes["base"]
    if parameters:
        kept = {"reference": recipe.reference, "out_dtype": recipe.out_dtype}
        recipe = Recipe.parse(space.recipe(list(loaded.settings.models), parameters)).model_copy(update=kept)
    loaded.evaluator.load(loaded.engine.build(recipe))
    results = {}
    for batch in in_batches(list(drafts), loaded.evaluator.batch_size):
        heard = loaded.evaluator.transcribe([prepare(study, clip) for clip in batch], [drafts[clip] for clip in batch])
        for (split, domain, index), transcript in zip(batch, heard, strict=True):
            results[split, domain, index] = loaded.data[split][domain].score(index, transcript)
    return results


@contextmanager
def open_scorer(study: Path, threads: int) -> Iterator[Scorer]:
    """Each thread is a process with a fixed share of the clips, whose features it keeps."""
    loaded = open_problem(study)

    def score(parameters: space.Parameters | None, split: str, drafts: Drafts) -> tuple[dict[str, float], Drafts]:
        clips = [(split, domain, index) for domain, data in loaded.data[split].items() for index in range(len(data))]
        shares = [{clip: drafts.get(clip, ()) for clip in clips[offset::threads]} for offset in range(threads)]
        jobs = [w.submit(score_share, study, parameters, share) for w, share in zip(workers, shares, strict=True)]
        results = {clip: result for job in jobs for clip, result in job.result().items()}
        rates = {
            name: pool((results[clip] for clip in clips if clip[1] == name), loaded.metrics[name]).rate
            for name in loaded.data[split]
        }
        return rates, {clip: result.tokens for clip, result in results.items()}

    with ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in range(threads)]
        yield score


def replay(study: Path, out: Path, trials: int, threads: int) -> None:
    loaded = open_problem(study)
    objective, models = loaded.objective, list(loaded.settings.models)
    record = read_json(out) if out.exists() else {"seed": SEED, "guard_penalty": GUARD_PENALTY, "trials": []}
    if "best" in record:
        raise SystemExit(f"{out} is finished. Name another file to start again.")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    search = optuna.create_study(sampler=optuna.samplers.CmaEsSampler(seed=SEED))
    search.enqueue_trial(space.start(models))
    done, drafts = record["trials"], {}

    with open_scorer(study, threads) as score:
        if "base" not in record:
            rates, drafts = score(None, "dev", {})
            record["base"] = {"dev": rates, "mean": objective.value(rates)}
        # Stored trials are told to a fresh sampler. Another processor may draw other points from the same distribution.
        for number in range(max(trials, len(done))):
            if 0 < number < len(done):
                search.enqueue_trial(done[number]["parameters"])
            trial = search.ask(space.ranges(models))
            _ = trial.relative_params  # Reading these makes an enqueued trial a member of its generation.
            if number == len(done):
                rates, tokens = score(trial.params, "dev", drafts)
                mean, broken = objective.value(rates), objective.broken_guards(rates, record["base"]["dev"])
                value = mean + GUARD_PENALTY * sum(broken.values())
                if not drafts or all(value < earlier["value"] for earlier in done):
                    drafts = tokens
                result = {"dev": rates, "mean": mean, "guards_hold": not broken, "value": value}
                done.append({"number": number, "parameters": trial.params, **result})
                write_json(out, record)
                print(number, result, flush=True)
            elif done[number]["parameters"] != trial.params:
                raise SystemExit(f"{out} comes from another study. Name another file.")
            search.tell(trial, done[number]["value"])

        best = min((trial for trial in done if trial["guards_hold"]), key=lambda trial: trial["mean"], default=None)
        if best:
            rates, _ = score(best["parameters"], "test", {})
            best = {**best, "test": rates, "test_mean": objective.mean(rates)}
        write_json(out, {**record, "best": best})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    replaying, pricing = commands.add_parser("replay"), commands.add_parser("price")
    for command in (replaying, pricing):
        command.add_argument("study", type=Path)
        command.add_argument("out", type=Path)
        command.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    replaying.add_argument("--trials", type=int, default=60)
    pricing.add_argument("--replay", type=Path, required=True, help="what `replay` wrote, finished or not")
    given = parser.parse_args()
    if given.command == "replay":
        replay(given.study, given.out, given.trials, given.threads)
    else:
        from baseline_price import price

        price(open_problem(given.study), given.replay, given.out, given.threads)


if __name__ == "__main__":
    main()
