"""What a running search tells its caller."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """The state of a running search."""

    activity: str
    trials: int
    trial_limit: int | None
    base: float | None
    """The base's mean error rate on all of dev, once known."""

    best: float | None
    """The same for the finalist that would win now."""

    seconds: float
    seconds_left: float | None
    """Until the winner is fixed, as far as that can be told yet."""

    winner_fixed: bool

    final_seconds: float | None
    """What scoring the baselines and the test sets will add."""

    overtime: bool
    """The time limit has passed, but the first trial, the base or a refit is still being scored."""

    model_labelled: bool = False
    """Whether some dev set has only audio. `base` and `best` then count disagreement with a model's labels."""

    estimate: float | None = None
    """The mean of the merge that the search is working on, from a part of dev. It may break a guard."""

    has_model: bool = False
    """Whether this command has written `best/`. Until `best` is known, that is trial 0, judged on a sample."""
