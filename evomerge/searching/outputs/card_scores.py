"""What a model card says of a run's scores."""

import re
from collections.abc import Iterator, Mapping

from huggingface_hub import EvalResult

from evomerge.building.model_card import TASK, Scores, literal, table, yaml_block
from evomerge.checkpoints.private import is_known_hub_id, last_name, without_user
from evomerge.store.run_record import RunRecord
from evomerge.store.summary import Decision, ModelResult, Split, SplitResult, Summary

_MEASURES = {"wer": "WER", "cer": "CER", "terms": "missed or false"}
_CONDITIONS = ("language", "weight", "normalizer", "max_new_tokens", "beam_size", "decoding")
"""The keys of a study that a reader needs in order to get the same figures."""

_SETTING = re.compile(r"[a-z_]*_(type|mode|method|sym)")
"""Keys of `decoding` whose text is a choice. Other text may be a path, a prompt or a list of names."""


def trial_words(trial: int | None, refitted: bool) -> str:
    return "the base model" if trial is None else f"trial {trial}{', refitted,' * refitted}"


def result_of(summary: Summary | None, trial: int | None, refitted: bool) -> ModelResult | None:
    known = (summary.best, *summary.finalists) if summary else ()
    return next((result for result in known if (result.trial, result.refitted) == (trial, refitted)), None)


def card_scores(summary: Summary | None, record: RunRecord, trial: int | None, refitted: bool) -> Scores:
    """Of one model of the run. The trial None is the base."""
    name = trial_words(trial, refitted)
    own = result_of(summary, trial, refitted)
    if not (summary and own and own.dev):
        return Scores([f"This is {name} of a search. It has no scores on the whole dev sets."])

    if own is not summary.best:
        paragraphs = [f"This is {name} of a search: a finalist, not the winner. Only the winner is scored on test."]
    elif trial is None:
        kept = "the earlier winner" if summary.earlier_run else name
        paragraphs = [f"This is {kept} of a search: no merge proved better on dev while holding the guards."]
    else:
        paragraphs = [f"This is {name} of a search: the winner among {summary.trials} trials."]
    if doubts := ", ".join(map(literal, own.dev.guards_in_doubt)):
        paragraphs.append(
            f"It exceeds the guard of {doubts} on dev, where the set is too small to tell that from chance."
        )
    paragraphs += earlier_run_paragraphs(summary)
    if not summary.complete:
        paragraphs.append("The search had not ended when this was written, so scores may be missing.")
    if own is summary.best and summary.decision:
        paragraphs += ["### Decision", *_decision(summary, summary.decision)]
    if own.test:
        paragraphs += ["### Test", "These sets had no say in the choice.", *_table(summary, own.test, "test")]
    paragraphs += [
        "### Dev",
        "The model was chosen on these sets, so they flatter it.",
        *_table(summary, own.dev, "dev"),
    ]
    if summary.model_labelled:
        paragraphs.append(
            "Model-labelled sets have no transcripts. Their figures, and their share of the mean, are disagreement "
            "with the labels of a parent or the base, not error rates, and they flatter the model that made the labels."
        )
    conditions = {
        key: _public(key.rpartition(".")[2], value)
        for key, value in record.inputs.items()
        if key.startswith(("evaluator.", "domains.")) and key.rpartition(".")[2] in _CONDITIONS
        if value not in (None, {})
    }
    paragraphs += ["### Conditions", yaml_block(conditions)] if conditions else []
    languages = [record.inputs.get(f"domains.{domain}.language") or "" for domain in summary.metrics]
    # The Hub takes ISO 639 codes only.
    codes = [match[1] for language in languages if (match := re.fullmatch("([a-z]{2,3})([-_].*)?", language.lower()))]
    on_test = [
        EvalResult(TASK, domain, domain, summary.metrics[domain], round(100 * rate, 2), dataset_split="test")
        for domain, rate in (own.test.domains if own.test else {}).items()
        if summary.metrics[domain] != "terms"
    ]
    return Scores(paragraphs, on_test, list(dict.fromkeys(codes)))


def earlier_run_paragraphs(summary: Summary | None) -> list[str]:
    if not (summary and summary.earlier_run):
        return []
    unscored = ", ".join(map(literal, summary.unscored))
    return [
        "The model `best` is the winner of an earlier search, whose own card names the models that it is made from."
        + f" This one was not scored on these domains of that search: {unscored}." * bool(unscored)
    ]


def _decision(summary: Summary, decision: Decision) -> Iterator[str]:
    """Not its `reason`, in which the other model's name may be a path."""
    yield f"Against {literal(_baseline_name(summary.against))}, the answer is: **{decision.answer}**."
    rows = [
        [
            "A lower mean" if one.part is None else f"The guard of {literal(one.part)}",
            percent(one.change.mean if one.change else None),
            " to ".join(map(percent, one.change.interval)) if one.change and one.change.interval else "-",
            percent(one.limit),
            f"{one.verdict} on {one.split}" if one.split else "needs a test set",
        ]
        for one in decision.checks
    ]
    if rows:
        yield table(["Condition", "Difference, points", "95% interval", "Allowed", "Verdict"], rows)


def _public(key: str, value: object) -> object:
    if key == "normalizer":
        return "own" if ":" in str(value) else value
    if isinstance(value, Mapping):
        return {inner: _public(str(inner), one) for inner, one in value.items()}
    is_choice = key == "language" or _SETTING.fullmatch(key)
    return value if is_choice or value is None or isinstance(value, int | float) else "not shown"


def _baseline_name(name: str) -> str:
    """A study may list a baseline by its path alone."""
    if is_known_hub_id(name):
        return name
    return last_name(name) if "/" in name else without_user(name)


def _table(summary: Summary, own: SplitResult, split: Split) -> Iterator[str]:
    results = [("**This model**", own)]
    for name, baseline in summary.baselines.items():
        if result := getattr(baseline, split):
            results.append((literal(_baseline_name(name)), result))
    measures = {
        domain: "disagreement (model-labelled)" if summary.is_model_labelled(domain, split) else _MEASURES[metric]
        for domain, metric in summary.metrics.items()
    }
    yield table(
        ["Errors, %", *(f"{literal(domain)} {measures[domain]}" for domain in own.domains), "Mean"],
        [
            [name, *(percent(r.domains.get(d)) + "†" * (d in r.broken_guards) for d in own.domains), percent(r.mean)]
            for name, r in results
        ],
    )
    if any(result.broken_guards for _, result in results):
        rival = "the base" if summary.against == "base" else literal(_baseline_name(summary.against))
        yield f"† Further behind {rival} than the domain's guard allows."


def percent(rate: float | None) -> str:
    return "-" if rate is None else f"{100 * rate:.1f}"
