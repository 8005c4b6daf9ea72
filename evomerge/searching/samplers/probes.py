"""Probes: large changes to the best starting point, which are tried one by one and then together."""

from collections import ChainMap
from collections.abc import Sequence

from evomerge.searching.trials import Trial, best_trial
from evomerge.study.space import Start


def gains_over(origin: Trial, probes: Sequence[Trial]) -> list[Trial]:
    return [probe for probe in probes if probe.is_ahead(0) and best_trial([origin, probe]) is probe]


def combinations(origin: Trial, gains: Sequence[Trial]) -> list[Start]:
    """The best two together, the best three, and so on. A lesser gain may be luck, or undo a greater one."""
    ranked = sorted(gains, key=lambda gain: gain.value or 0)
    changes = [{name: value for name, value in gain.point.items() if value != origin.point[name]} for gain in ranked]
    return [
        Start(f"the best {count} probes together", dict(ChainMap(*changes[:count], dict(origin.point))))
        for count in range(2, len(changes) + 1)
    ]
