"""How far a search's results can be trusted, in words."""

from collections.abc import Iterator

from evomerge.reporting.tables import bounds, points
from evomerge.store.summary import SPLITS, Contrast, Summary

_FEWEST = {"wer": (1000, "words"), "cer": (3000, "characters"), "terms": (1000, "terms")}
"""On so many, two like models' rates of 20% still differ by chance with a standard error of about one point."""


def caveats(summary: Summary) -> list[str]:
    contrasts = {name: contrast for name, contrast in summary.contrasts.items() if not summary.is_winner(name)}
    return [*_noise(contrasts), *forgetting(summary), *_drop(summary), *_small_dev(summary)]


def forgetting(summary: Summary) -> list[str]:
    base = None if "base" not in summary.contrasts or summary.is_winner("base") else summary.contrasts["base"]
    return [*_losses(summary), *_out_of_domain(summary, base)]


def _noise(contrasts: dict[str, Contrast]) -> Iterator[str]:
    means = {name: contrast.mean for name, contrast in contrasts.items() if contrast.mean}
    if not all(change.interval for change in means.values()):
        yield "A test set has too few utterances, so it is not known which differences in the mean are noise."
        return
    if worse := [name for name, change in means.items() if change.sign > 0]:
        yield f"On test it is worse, beyond noise, than {', '.join(worse)}."
    if unclear := [f"{name} ({bounds(change)})" for name, change in means.items() if not change.sign]:
        yield f"On test its difference from {', '.join(unclear)} is within noise."
    elif means and not worse:
        yield "On test each of those leads is beyond noise."


def _losses(summary: Summary) -> Iterator[str]:
    """Each domain and group is judged on test, or for want of that on dev if that has transcripts."""
    base, judged = summary.baselines.get("base"), set(summary.out_of_domain)
    for split in reversed(SPLITS):
        if (result := getattr(base, split, None)) and result.contrast:
            changes = {
                name: change
                for name, change in result.contrast.parts.items()
                if name not in judged and not summary.is_model_labelled(name, split)
            }
            if lost := ", ".join(f"{name} ({bounds(change)})" for name, change in changes.items() if change.sign > 0):
                yield f"It has forgotten some: on {split} it is worse than the base, beyond noise, in {lost}."
            judged |= changes.keys()


def _out_of_domain(summary: Summary, base: Contrast | None) -> Iterator[str]:
    if not base:
        return
    for domain in (name for name in summary.out_of_domain if name not in summary.earlier_domains):
        change = base.domains[domain]
        reading = {1: "it has forgotten some", 0: "within noise", -1: "a gain"}[change.sign]
        reading = reading if change.interval else "too little speech to tell"
        yield f"Out of domain, on {domain}, it differs from the base by {bounds(change)}: {reading}."


def _drop(summary: Summary) -> Iterator[str]:
    """The base was chosen on neither set, so its own change tells how much harder test is."""
    if (own := summary.best.drop) is None:
        return
    base = summary.baselines.get("base")
    beside = f", and the base's by {points(base.drop)}" if base and base.drop is not None else ""
    where = ", over the domains whose dev set has transcripts," if summary.model_labelled else ""
    yield f"From dev to test{where} the winner's mean changes by {points(own)} points{beside}."


def _small_dev(summary: Summary) -> Iterator[str]:
    small = []
    for domain, size in summary.sizes.get("dev", {}).items():
        fewest, unit = _FEWEST[summary.metrics[domain]]
        small += [f"{domain} ({size.length:,} {unit})"] * (size.length < fewest)
    if small:
        yield f"Dev is too small to tell merges a point apart in {', '.join(small)}. More would give a surer winner."
