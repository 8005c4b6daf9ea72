"""Scoring one model, in this process."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.evaluation.counts import Scored, pool
from evomerge.evaluation.evaluator import Evaluator, in_batches
from evomerge.evaluation.pieces import transcribe
from evomerge.evaluation.speech_set import SpeechSet


@dataclass(frozen=True)
class SetScore:
    wer: float
    cer: float
    errors: int
    words: int
    utterances: int


@dataclass(frozen=True)
class Evaluation:
    mean: float
    """Of the sets' word error rates."""

    domains: dict[str, SetScore]


def evaluate_model(
    model: Checkpoint, evaluator: Evaluator, sets: Mapping[str, SpeechSet], listener: Callable[[int, int], None] | None
) -> Evaluation:
    evaluator.load(model)
    domains, done, total = {}, 0, sum(map(len, sets.values()))
    for name, data in sets.items():
        results: list[Scored] = []
        for batch in in_batches(range(len(data)), evaluator.batch_size):
            transcripts = transcribe(evaluator, [data.prepare(index) for index in batch])
            results += map(data.score, batch, transcripts)
            done += len(batch)
            if listener:
                listener(done, total)
        words = pool(results, "wer")
        domains[name] = SetScore(words.rate, pool(results, "cer").rate, words.errors, words.length, len(data))
    return Evaluation(fmean(score.wer for score in domains.values()), domains)
