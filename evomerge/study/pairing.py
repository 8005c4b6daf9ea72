"""Which domains each parent was tuned for, and which parents no dev set covers."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from evomerge.errors import InputError
from evomerge.speech.languages import find_language
from evomerge.study.file import Study
from evomerge.study.space import BASE

_WORD = re.compile(r"[^\W\d_]+\d*|\d+")


@dataclass(frozen=True)
class Pairing:
    """Each parent's domains, among those with a dev or a train set, and the parents whose share must not fall."""

    domains: Mapping[str, list[str]]
    kept: list[str]
    notes: list[str]


def pair(study: Study, can_keep: bool = True, earlier: Collection[str] = ()) -> Pairing:
    """A plug-in's space may be one that cannot keep a parent's share. That of an `earlier` run is always kept."""
    domains = {parent: _domains_of(parent, study) for parent in study.models}
    notes = []
    guessed = [name for name, own in domains.items() if own and name not in own and not study.models[name].domains]
    if guessed:
        pairs = ", ".join(f"{name} with {' and '.join(domains[name])}" for name in guessed)
        notes.append(f"Models are paired with domains: {pairs}. A model's `domains` overrides that.")
    if study.keep is not None:
        return Pairing(domains, list(dict.fromkeys([*study.keep, *earlier])), notes)
    if uncovered := [name for name in _uncovered(study, domains) if name not in earlier]:
        their = "its" if len(uncovered) == 1 else "their"
        outcome = (
            f"so the search does not lower {their} share. Name each model's `domains`, or lift this with `keep: []`."
            if can_keep
            else f"and the space {study.space.kind} is free to lower {their} share."
        )
        notes.append(f"No dev set is known to speak for {', '.join(uncovered)}, {outcome}")
    elif len(study.models) > 1 and not any(domains.values()):
        notes.append(
            "No model is paired with a domain, so the search drops any that does not help on dev. "
            "To prevent that, name each model's `domains`, or list it under `keep`."
        )
    return Pairing(domains, [*uncovered, *earlier] if can_keep else [], notes)


def pair_by_exact_name(study: Study) -> Pairing:
    """As a run did that began before dev was held out."""
    domains = {parent: [parent] if parent in _with_audio(study) else [] for parent in study.models}
    return Pairing(domains, study.keep or [], [])


def labellers_of(domain: str, study: Study, pairing: Pairing) -> list[str]:
    """The models that label a dev set that has only audio: the domain's parents, or for want of any the base."""
    parents = [parent for parent, own in pairing.domains.items() if domain in own]
    if not parents and study.domains[domain].weight:
        raise InputError(
            "it has no transcripts, and no model is known to be tuned for it, so there is none to label it. List "
            f"{domain} under that model's `domains`, or make it only a guard with `weight: 0`, or transcribe it."
        )
    return parents or [BASE]


def labelling_note(labellers: Mapping[str, Sequence[str]]) -> str:
    pairs = ", ".join(f"{domain} by {' and '.join(models)}" for domain, models in labellers.items())
    return f"Dev sets that have only audio are model-labelled: {pairs}."


def _uncovered(study: Study, domains: Mapping[str, list[str]]) -> list[str]:
    objective = study.objective
    parts = objective.aims if objective.is_multiple else [None]
    steering = {name for part in parts for name in objective.members(part)}
    is_described = any(
        domains[name] or parent.calibration or parent.domains is not None or _hints_at_a_domain(name, study)
        for name, parent in study.models.items()
    )
    # Where nothing tells the parents apart, a domain for each is taken to cover them all.
    if len(study.models) == 1 or (not is_described and len(steering) >= len(study.models)):
        return []
    return [parent for parent, own in domains.items() if steering.isdisjoint(own)]


def _hints_at_a_domain(parent: str, study: Study) -> bool:
    """Whether a word of its name, which another parent's lacks, is in the name of a domain, even of a test set."""
    common = set.intersection(*(set(_words(name)) for name in study.models))
    return any((set(_words(parent)) - common).intersection(_words(name)) for name in study.domains)


def _with_audio(study: Study) -> list[str]:
    return [name for name, domain in study.domains.items() if domain.dev or domain.train]


def _domains_of(parent: str, study: Study) -> list[str]:
    """By the most reliable match that finds any."""
    if (named := study.models[parent].domains) is not None:
        return named
    usable = _with_audio(study)
    # A guard stands for what the base knew, so only its own name gives it to a parent.
    open_to_guesses = [name for name in usable if study.domains[name].weight or name not in study.objective.guarded]
    matchers: list[Callable[[], Sequence[str]]] = [
        lambda: [name for name in usable if name == parent],
        lambda: [name for name in usable if _words(name) == _words(parent)],
        lambda: _by_audio(parent, usable, study),
        lambda: _named_within(parent, open_to_guesses),
        lambda: [name for name in open_to_guesses if _contains(_words(name), _words(parent))],
        lambda: _by_language(parent, open_to_guesses, study),
    ]
    return next((list(found) for match in matchers if (found := match())), [])


def _words(name: str) -> list[str]:
    return _WORD.findall(name.casefold())


def _contains(words: list[str], part: list[str]) -> bool:
    return bool(part) and any(words[start : start + len(part)] == part for start in range(len(words)))


def _by_audio(parent: str, domains: Sequence[str], study: Study) -> list[str]:
    calibration = study.models[parent].calibration
    paths = {os.path.normpath(source.path) for source in (calibration.audio if calibration else None) or ()}
    sets = {name: (study.domains[name].dev, study.domains[name].train) for name in domains}
    return [name for name, own in sets.items() if any(one and os.path.normpath(one.path) in paths for one in own)]


def _named_within(parent: str, domains: Sequence[str]) -> list[str]:
    """`whisper-fr-calls` has `fr-calls` rather than `fr`. With two names of one length it is ambiguous."""
    found = [name for name in domains if _contains(_words(parent), _words(name))]
    longest = [name for name in found if all(_contains(_words(name), _words(other)) for other in found)]
    return longest if len(longest) == 1 else []


def _by_language(parent: str, domains: Sequence[str], study: Study) -> list[str]:
    """The one domain in a language that this parent's name has, and no other parent's."""
    others = {code for name in study.models if name != parent for code in _languages_in(name)}
    spoken = {name: _languages_of(name, study) & _languages_in(parent) for name in domains}
    found = [name for name, codes in spoken.items() if codes]
    return found if len(found) == 1 and others.isdisjoint(spoken[found[0]]) else []


def _languages_of(domain: str, study: Study) -> set[str]:
    """As stated, or else by its name: `cv-fr` beside `cv-it` is French, though `cv` is a language's code too."""
    if stated := study.domains[domain].language:
        return {code for code in [_code(stated)] if code}
    named = [_languages_in(name) for name in study.domains]
    return _languages_in(domain) - (set.intersection(*named) if len(named) > 1 else set())


def _languages_in(name: str) -> set[str]:
    return {code for word in _words(name) if (code := _code(word))}


def _code(written: str) -> str | None:
    language = find_language(written)
    return language.language if language else None
