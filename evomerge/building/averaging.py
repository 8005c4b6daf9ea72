"""Which checkpoints of one training run are averaged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from evomerge.checkpoints.runs.espnet import espnet_run
from evomerge.checkpoints.runs.lightning import lightning_run
from evomerge.checkpoints.runs.run import Saved, TrainingRun
from evomerge.checkpoints.runs.trainer import trainer_run
from evomerge.checkpoints.sources import locate
from evomerge.errors import InputError
from evomerge.files import find_path

_COUNTS = (1, 2, 3, 5, 8)
"""The sizes of the averages that dev data chooses among. The largest bounds the checkpoints that are decoded."""

Rate = Callable[[Sequence[Path]], float]
"""The error rate of the average of some checkpoints."""


@dataclass(frozen=True)
class Selection:
    """Some checkpoints, the earliest first, and the rule that chose them."""

    rule: str
    checkpoints: list[Path]
    rate: float | None = None
    """That of their average on the dev data."""


@dataclass(frozen=True)
class AverageReport:
    """What `average` has written, and all that it tried on the dev data, the best first."""

    output: Path
    chosen: Selection
    tried: list[Selection]


def open_run(written: Sequence[str]) -> TrainingRun:
    """One folder of a trainer, or several checkpoints, the earliest first."""
    if len(written) > 1:
        paths = [Path(locate(one, [Path.cwd()])) for one in written]
        if twice := [path for path in paths if paths.count(path) > 1]:
            raise InputError(f"{twice[0]} is named twice. Name each checkpoint once.")
        return TrainingRun("the list", [Saved(path, {}) for path in paths])
    folder = find_path(written[0], [Path.cwd()])
    if not folder:
        raise InputError(f"there is no folder '{written[0]}'. Name a trainer's folder, or several checkpoints.")
    run = trainer_run(folder.absolute()) or espnet_run(folder.absolute()) or lightning_run(folder.absolute())
    if not run:
        raise InputError(
            f"{folder} holds no checkpoint-N, Nepoch.pth or .ckpt. Name the folder that has them, or list the files."
        )
    return run


def last(run: TrainingRun, count: int) -> Selection:
    if count > len(run.checkpoints):
        raise InputError(f"--last {count}: {run.label} has only {len(run.checkpoints)} checkpoints. Ask for fewer.")
    return Selection(f"the last {count}", [one.path for one in run.checkpoints[-count:]])


def best(run: TrainingRun, count: int, asked: str | None) -> Selection:
    metric = run.metric(asked)
    if not metric:
        raise InputError(f"{run.label} has no known metric for its checkpoints. Use --metric, --last or --data.")
    ranked = run.ranked(metric)
    if count > len(ranked):
        raise InputError(f"--best {count}: only {len(ranked)} checkpoints have a logged {metric}. Ask for fewer.")
    rule = f"the {count} with the {'lowest' if run.falls(metric) else 'highest'} {metric}"
    return Selection(rule, _in_order(run, ranked[:count]))


def tried_on_dev(run: TrainingRun, asked: str | None, rate: Rate) -> list[Selection]:
    """The best first. Of two that are level, the average of more checkpoints leads."""
    metric = run.metric(asked)
    selections = [last(run, count) for count in _counts(len(run.checkpoints))]
    if metric:
        selections += [best(run, count, metric) for count in _counts(len(run.ranked(metric)))]
    pool = _in_order(run, [path for one in selections for path in one.checkpoints])
    ranked = sorted(pool, key=lambda path: (rate([path]), -pool.index(path)))
    counts = [1] if metric else _counts(len(ranked))
    selections += [Selection(f"the best {count} on dev", _in_order(run, ranked[:count])) for count in counts]
    selections.append(Selection("the greedy soup", _greedy_soup(run, ranked, rate)))
    scored = [Selection(one.rule, one.checkpoints, rate(one.checkpoints)) for one in selections]
    return sorted(scored, key=lambda one: (one.rate, -len(one.checkpoints)))


def _greedy_soup(run: TrainingRun, ranked: Sequence[Path], rate: Rate) -> list[Path]:
    """From the best on, each joins unless it makes the average worse (Wortsman et al., arXiv 2203.05482)."""
    soup = [ranked[0]]
    for path in ranked[1:]:
        larger = _in_order(run, [*soup, path])
        if rate(larger) <= rate(soup):
            soup = larger
    return soup


def _counts(available: int) -> list[int]:
    return sorted({min(count, available) for count in _COUNTS})


def _in_order(run: TrainingRun, paths: Sequence[Path]) -> list[Path]:
    return [one.path for one in run.checkpoints if one.path in paths]
