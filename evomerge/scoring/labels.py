"""References for the dev sets that have only audio: made by a model on the workers, and kept in the run folder."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from evomerge.errors import InputError
from evomerge.evaluation.counts import score, usual_metric
from evomerge.evaluation.evaluator import Proxy, in_batches
from evomerge.files import hash_values, read_json, write_json
from evomerge.scoring.monitor import Monitor
from evomerge.store.run_folder import RunFolder
from evomerge.study.loaded import LoadedStudy
from evomerge.study.space import BASE
from evomerge.workers.pool import Pool
from evomerge.workers.tasks import Transcribe

_BASE_SPEEDS = (0.8, 0.9)
"""The speeds at which the base may hear a guard's audio, the best first.

Against the base's plain transcripts, every near-tie that a merge decides otherwise counts as a regression, also where
the merge is right. Slowed audio draws those ties anew, so that they count against the base about as often.
"""

_CHECKED_CLIPS = 8
_MOST_DISAGREEMENT = 0.1
"""The share of a model's characters that a proxy or another speed may change. Beyond it, labels lose accuracy."""


class Label(BaseModel):
    """One clip's reference, and the model that made it."""

    id: str
    model: str
    text: str


class LabelRecord(BaseModel):
    """`labels.json`."""

    format: Literal[1] = 1
    inputs: str
    """A hash of the run's inputs, which may change for as long as the run has no scores."""

    domains: dict[str, list[Label]] = {}


@dataclass(frozen=True)
class _Decoding:
    """A way in which a model transcribes a domain's dev clips. With no proxy, it is at full fidelity."""

    domain: str
    model: str
    proxy: Proxy | None = None
    speed: float = 1.0


class Labeller:
    """Gives a study's unlabelled dev sets their references."""

    def __init__(self, study: LoadedStudy, folder: RunFolder, pool: Pool, monitor: Monitor) -> None:
        self._study = study
        self._file = folder.labels
        self._pool = pool
        self._monitor = monitor

    def label(self, inputs: Mapping[str, Any]) -> None:
        """With the labels that a run of these inputs has stored, or else with new ones."""
        study = self._study
        if not study.labellers:
            return
        record = self._read(hash_values(sorted(inputs.items())))
        for domain in study.labellers:
            data = study.data["dev"][domain]
            labels = record.domains.get(domain) or self._make_labels(domain)
            if [label.id for label in labels] != [utterance.id for utterance in data.utterances]:
                raise InputError(f"{self._file} lists other clips than {domain} has. Delete it to label them again.")
            data.label([label.text for label in labels])
            if not any(data.lengths):
                raise InputError(
                    f"{' and '.join(study.labellers[domain])} heard no word in the dev set of {domain}, so it cannot "
                    "be labelled. Check its audio and its `language`, or transcribe it."
                )
            # The metric goes by the script, of which there was nothing to see.
            written = study.data["test"].get(domain, data)
            study.metrics[domain] = study.settings.domains[domain].metric or usual_metric(written.utterances)
            if domain not in record.domains:
                study.file_guard.check()
                record.domains[domain] = labels
                write_json(self._file, record.model_dump())

    def _read(self, inputs: str) -> LabelRecord:
        if not self._file.exists():
            return LabelRecord(inputs=inputs)
        try:
            record = LabelRecord.model_validate(read_json(self._file))
        except ValidationError:
            raise InputError(f"{self._file} is damaged, or from a newer evomerge. Restore it, or upgrade.") from None
        return record if record.inputs == inputs else LabelRecord(inputs=inputs)

    def _make_labels(self, domain: str) -> list[Label]:
        """Several models take the clips in turn, which favours none and costs no more than one."""
        utterances = self._study.data["dev"][domain].utterances
        models = self._study.labellers[domain]
        logging.getLogger("evomerge").warning(f"Labelling the {len(utterances):,} dev clips of {domain}.")
        labels = {}
        for turn, model in enumerate(models[: len(utterances)]):
            own = range(turn, len(utterances), len(models))
            sample = own[:: math.ceil(len(own) / _CHECKED_CLIPS)]
            decoding = self._choose_decoding(_Decoding(domain, model), sample)
            for index, text in zip(own, self._transcribe(decoding, own), strict=True):
                labels[index] = Label(id=utterances[index].id, model=model, text=text)
        return [labels[index] for index in range(len(utterances))]

    def _choose_decoding(self, exact: _Decoding, sample: Sequence[int]) -> _Decoding:
        """The fastest proxy, and for the base the best speed, that keep to the model's own transcripts."""
        prepared = map(self._study.data["dev"][exact.domain].prepare, sample)
        by_proxies = [replace(exact, proxy=proxy) for proxy in self._study.proxies(prepared)]
        fastest = self._first_faithful(by_proxies, exact, sample)
        slowed = [replace(fastest, speed=speed) for speed in _BASE_SPEEDS] if exact.model == BASE else []
        return self._first_faithful(slowed, fastest, sample)

    def _first_faithful(self, options: Sequence[_Decoding], plain: _Decoding, sample: Sequence[int]) -> _Decoding:
        """The first option that agrees with the plain decoding on the sample, or else that one."""
        if not options:
            return plain
        normalize = self._study.data["dev"][plain.domain].normalize
        expected = self._transcribe(plain, sample)
        for option in options:
            pairs = zip(expected, self._transcribe(option, sample), strict=True)
            edits = [score(reference, text, (), normalize).characters for reference, text in pairs]
            # Capped, so that one runaway transcript does not decide the matter.
            changed = sum(min(one.errors, one.length) for one in edits)
            if changed <= _MOST_DISAGREEMENT * sum(one.length for one in edits):
                return option
        return plain

    def _transcribe(self, decoding: _Decoding, indices: Sequence[int]) -> list[str]:
        study = self._study
        data = study.data["dev"][decoding.domain]
        size = min(study.evaluator.batch_size, math.ceil(len(indices) / 2))  # Work for two, even in a sample.
        batches: dict[int, Sequence[int]] = {}

        def tasks() -> Iterator[Transcribe]:
            for batch in in_batches(indices, size):
                task = Transcribe(
                    model=f"labels by {decoding.model}",
                    recipe=study.unmerged[decoding.model],
                    clips=[data.prepare(index, decoding.speed) for index in batch],
                    drafts=[()] * len(batch),
                    proxy=decoding.proxy,
                )
                batches[id(task)] = batch
                yield task

        texts = {}
        for job in self._pool.run(tasks(), self._monitor.tick):
            if job.failure:
                raise type(job.failure)(f"{decoding.model} could not label {decoding.domain}: {job.failure}")
            for index, transcript in zip(batches.pop(id(job.task)), job.result, strict=True):
                texts[index] = transcript.text
        return [texts[index] for index in indices]
