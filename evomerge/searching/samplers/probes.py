"""Changes that are too large for a sampler's steps: probes of the best start, and the retreat from a broken guard."""

from collections import ChainMap
from collections.abc import Iterator, Sequence

from evomerge.searching.trials import Trial
from evomerge.study.space import BASE, Continuous, Dimension, Point, Start

_RETREATS = ((0.75, 0.5), (0.25,))
"""Shares of the start's coordinates. Each stage goes through the first steps before any takes the last."""


def combinations(origin: Trial, gains: Sequence[Trial]) -> list[Start]:
    """The best two together, the best three, and so on. A lesser gain may be luck, or undo a greater one."""
    ranked = sorted(gains, key=lambda gain: gain.value or 0)
    changes = [{name: value for name, value in gain.point.items() if value != origin.point[name]} for gain in ranked]
    return [
        Start(f"the best {count} probes together", dict(ChainMap(*changes[:count], dict(origin.point))))
        for count in range(2, len(changes) + 1)
    ]


def retreats(start: Point, dimensions: Sequence[Dimension], to_earlier: bool = False) -> Iterator[Start]:
    """Ever nearer to the base, or to an earlier winner. The stages take turns at shrinking what leads away from it."""
    away, goal = (("weight", "emphasis"), "the earlier winner") if to_earlier else (("lambda",), "the base")
    scales = [d for d in dimensions if isinstance(d, Continuous) and d.parameter in away and d.model != BASE]
    point = start
    stages = dict.fromkeys(dimension.stage for dimension in scales)
    for stage, factor in ((stage, factor) for steps in _RETREATS for stage in stages for factor in steps):
        point = {**point, **{d.name: float(start[d.name]) * factor for d in scales if d.stage == stage}}
        yield Start(f"nearer to {goal}", point)
