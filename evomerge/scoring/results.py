"""Candidates' results on the study's utterances, as the run folder and the machine's cache hold them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from evomerge.config.plugins import code_version
from evomerge.errors import InputError
from evomerge.evaluation.counts import Edits, Measure, Scored, pool
from evomerge.evaluation.evaluator import EXPECTED, Proxy, RunsProgram, Transcript
from evomerge.evaluation.paired import Difference, difference
from evomerge.evaluation.speech_set import SpeechSet
from evomerge.files import hash_values
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.subsets import Subset
from evomerge.store.cache import Cache, Label
from evomerge.store.run_folder import RunFolder
from evomerge.store.summary import Split
from evomerge.study.domains import terms_part
from evomerge.study.loaded import LoadedStudy
from evomerge.study.objective import GuardVerdict, Rates
from evomerge.study.space import BASE

Key = tuple[str, int]

_CHANCE_ERRORS = 2
"""On one clip. A merge that loses more there has run away or dropped words, which no guard puts down to chance."""


class Results:
    """Every transcript of a run, scored. Wherever a proxy is an argument, None stands for full fidelity."""

    def __init__(self, study: LoadedStudy, folder: RunFolder, cache: Cache) -> None:
        self._study = study
        self._folder = folder
        self._cache = cache
        self.objective = study.objective
        self.dev, self.test = (
            Subset(split, {name: list(range(len(data))) for name, data in study.data[split].items()})
            for split in study.data
        )
        self.guarded = self.dev.only(study.objective.guarded)
        self._uses_cache = not isinstance(study.evaluator, RunsProgram)
        self._decoder = study.evaluator.fingerprint, code_version(type(study.evaluator))
        self._held = lru_cache(maxsize=64)(self._read)

    @property
    def base(self) -> Candidate:
        return self._study.baselines[BASE]

    @property
    def fallback(self) -> Candidate:
        """What wins if no trial does: the base, or the earlier winner that the study adds to."""
        return self._study.baselines[self._study.fallback]

    @property
    def rival(self) -> Candidate:
        """The model that guards and the decision compare with. By default it is the base."""
        return self._study.baselines[self._study.against]

    @cached_property
    def rival_rates(self) -> Rates:
        """It must have been scored on the guards' domains."""
        return self.rates(self.rival, self.guarded)

    def of(self, candidate: Candidate, split: Split, proxy: Proxy | None = None) -> Mapping[Key, Scored]:
        return self._held(candidate.fingerprint, _part(split, proxy))

    def missing(self, candidate: Candidate, subset: Subset, proxy: Proxy | None = None) -> list[Key]:
        results = self.of(candidate, subset.split, proxy)
        return [key for key in subset.keys if key not in results]

    def parts(self, subset: Subset) -> dict[str, tuple[str, Measure]]:
        """What is counted on it, by name: each domain's errors, and those in its terms. With the domain."""
        parts: dict[str, tuple[str, Measure]] = {}
        for domain in subset.indices:
            parts[domain] = domain, self._study.metrics[domain]
            if (subset.split, domain) in self._study.with_terms:
                parts[terms_part(domain)] = domain, "terms"
        return parts

    def rates(self, candidate: Candidate, subset: Subset, proxy: Proxy | None = None) -> Rates:
        results = self.of(candidate, subset.split, proxy)
        return {
            name: pool((results[domain, index] for index in subset.indices[domain]), measure).rate
            for name, (domain, measure) in self.parts(subset).items()
        }

    def edits(self, candidate: Candidate, subset: Subset, proxy: Proxy | None) -> dict[str, list[Edits]]:
        results = self.of(candidate, subset.split, proxy)
        return {
            name: [results[domain, index].edits(measure) for index in subset.indices[domain]]
            for name, (domain, measure) in self.parts(subset).items()
        }

    def differences(
        self, first: Candidate, second: Candidate, subset: Subset, proxy: Proxy | None = None
    ) -> dict[str, Difference]:
        ours, theirs = (self.edits(candidate, subset, proxy) for candidate in (first, second))
        return {name: difference(ours[name], theirs[name]) for name in ours}

    def guards(self, candidate: Candidate, subset: Subset, proxy: Proxy | None = None) -> GuardVerdict:
        """The rival too must have been scored on the subset's guarded domains."""
        guarded = subset.only([name for name in self.objective.guarded if name in subset.indices])
        own, rival = (self.rates(model, guarded, proxy) for model in (candidate, self.rival))
        ours, theirs = (self.edits(model, guarded, proxy) for model in (candidate, self.rival))
        gaps = {name: difference(ours[name], theirs[name], _CHANCE_ERRORS) for name in ours}
        return self.objective.judge(own, rival, gaps)

    def add(
        self,
        candidate: Candidate,
        split: Split,
        proxy: Proxy | None,
        transcripts: Iterable[tuple[Key, Transcript | float]],
    ) -> None:
        """A number stands for a clip's expected errors."""
        self._study.file_guard.check()
        part, data = _part(split, proxy), self._study.data[split]
        results = self._held(candidate.fingerprint, part)
        new = {(domain, index): _scored(data[domain], index, result) for (domain, index), result in transcripts}
        results |= new
        self._folder.write_results(candidate.fingerprint, part, self._rows(split, results, proxy))
        for domain in {domain for domain, _ in new} if self._uses_cache and not proxy else ():
            keys = [(domain, index) for index in range(len(data[domain]))]
            if all(key in results for key in keys):
                audio = data[domain].clips.digest
                content = json.dumps([(results[key].hypothesis, results[key].tokens, audio(key[1])) for key in keys])
                self._cache.keep(self._cache_key(candidate, split, domain), content, self._label(split, domain))

    def recall(self, candidate: Candidate, subset: Subset) -> None:
        """Take from the cache what other runs have decoded at full fidelity."""
        if not self._uses_cache:
            return
        for domain in dict.fromkeys(domain for domain, _ in self.missing(candidate, subset)):
            if path := self._cache.find(
                self._cache_key(candidate, subset.split, domain), self._label(subset.split, domain)
            ):
                with suppress(OSError, ValueError):
                    stored, clips = json.loads(path.read_text()), self._study.data[subset.split][domain].clips
                    transcripts = [
                        ((domain, index), Transcript(text, tuple(tokens)))
                        for index, (text, tokens, audio) in enumerate(stored)
                        if audio == clips.digest(index)
                    ]
                    self.add(candidate, subset.split, None, transcripts)

    def _label(self, split: Split, domain: str) -> Label:
        return Label("transcripts", [self._study.data[split][domain].path])

    def _cache_key(self, candidate: Candidate, split: Split, domain: str) -> str:
        study = self._study
        decoding = self._decoder, study.settings.evaluator.model_dump(exclude={"normalizer", "timeout"})
        clips, own = study.data[split][domain].digest, sorted(study.own_decoding.items())
        return hash_values("transcripts", candidate.fingerprint, clips, decoding, study.device, *own)

    def _rows(self, split: Split, results: Mapping[Key, Scored], proxy: Proxy | None) -> Iterator[dict[str, Any]]:
        for (domain, index), scored in sorted(results.items()):
            data = self._study.data[split][domain]
            utterance = data.utterances[index]
            about = {} if proxy else {"id": utterance.id, "speaker": utterance.speaker, "reference": utterance.text}
            counts = {**vars(scored), "words": vars(scored.words), "characters": vars(scored.characters)}
            terms = counts.pop("terms")
            counts |= {"terms": vars(terms)} if data.terms else {}
            yield {"domain": domain, "index": index, **about, "audio": data.clips.digest(index), **counts}

    def _read(self, fingerprint: str, part: str) -> dict[Key, Scored]:
        """The errors are counted anew, so that no count outlives the normaliser that made it."""
        results = {}
        for row in self._folder.read_results(fingerprint, part):
            domain, index = row["domain"], row["index"]
            data = self._study.data["dev" if part.startswith("dev") else "test"][domain]
            if index >= len(data) or row["audio"] != data.clips.digest(index):
                changed = data.utterances[min(index, len(data) - 1)]
                raise InputError(
                    f"{changed.place}: {changed.audio} has changed since this run scored it. Restore it, or use "
                    "another --out."
                )
            if EXPECTED in part:
                results[domain, index] = Scored("", (), Edits(**row["words"]), Edits(**row["characters"]))
            else:
                results[domain, index] = data.score(index, Transcript(row["hypothesis"], tuple(row["tokens"])))
        return results


def _scored(data: SpeechSet, index: int, result: Transcript | float) -> Scored:
    if isinstance(result, Transcript):
        return data.score(index, result)
    return data.score(index, Transcript("")).expecting(result)


def _part(split: Split, proxy: Proxy | None) -> str:
    return f"{split}.{proxy.name}" if proxy else split
