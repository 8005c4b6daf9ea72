"""The quick transcription check: whether a merge still transcribes a few clips about as well as some parent does."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.ctc import is_headless
from evomerge.checkpoints.private import public_name
from evomerge.checkpoints.views import View
from evomerge.checkpoints.vocabulary import read_vocabulary
from evomerge.errors import InputError
from evomerge.evaluation.counts import score
from evomerge.evaluation.evaluator import Evaluator, EvaluatorOptions, open_evaluator
from evomerge.evaluation.normalizers import plain
from evomerge.evaluation.pieces import prepare, transcribe_within_memory
from evomerge.evaluation.single_model import SetScore, Transcribed
from evomerge.evaluation.speech_set import SpeechSet, check_languages, check_stated_language
from evomerge.files import write_json
from evomerge.speech.audio import read_audio
from evomerge.speech.formats import read_data
from evomerge.speech.source import DataSource

_log = logging.getLogger("evomerge")
_CLIPS = 6
_RUNAWAY = 3, 20
"""A transcript has run away beyond so many times the reference's characters, and so many more."""

_FAR_WORSE = 1.5, 0.15
"""An error rate is far worse beyond so many times another, and so much more. A few clips are a noisy measure."""


@dataclass(frozen=True)
class _Result:
    """How one model did on the clips. It is stored beside the weights, so it has no paths or transcripts."""

    model: str
    cer: float
    """No clip counts for more errors than it has characters, so that one runaway does not decide."""

    empty: int
    runaway: int


class SmokeTest:
    """Transcribes a few clips with a merge, and compares it with its parents."""

    def __init__(self, model: Checkpoint, source: DataSource, language: str | None, device: str) -> None:
        """Reads the clips, so that bad data is found before the merge. `model` has the merge's config and tokenizer."""
        self._device = device
        self._source = source
        self._language = language
        spoken = [one for one in read_data(source, language) if plain(one.text, one.language)]
        if not spoken:
            raise InputError(f"{source.path}: every transcript is empty, so it has no error rate. Fill in `text`.")
        count = min(_CLIPS, len(spoken))
        self._utterances = [spoken[index * len(spoken) // count] for index in range(count)]
        self._evaluator = _evaluator_as_written(model, device)
        check_stated_language(language, self._evaluator)
        check_languages(self._utterances, self._evaluator)
        for utterance in self._utterances:
            read_audio(utterance, self._evaluator.sample_rate)

    def run(self, merge: Checkpoint, parents: Sequence[Checkpoint]) -> tuple[dict[str, Any], str | None]:
        """The report, and the failure if any."""
        ours = self._score(merge, self._evaluator)
        scored = (self._score(one, self._evaluator_for(one, merge)) for one in parents if not is_headless(one))
        theirs, failure = _compare(ours, scored, len(self._utterances))
        report = {"passed": not failure, "clips": len(self._utterances), "merge": vars(ours)}
        report["parents"] = [vars(one) for one in theirs]
        return report, failure and f"{failure} Check the recipe, and that --language is that of the clips."

    def score_all(self, models: Sequence[Checkpoint]) -> list[SetScore]:
        """On every clip of the set. They have the merge's shape and tokens."""
        sets = {"data": SpeechSet(self._source, self._language, self._evaluator, plain)}
        decoded = (Transcribed(model, self._evaluator, sets, None) for model in models)
        return [one.evaluation(None, worst=0).domains["data"] for one in decoded]

    def _evaluator_for(self, parent: Checkpoint, merge: Checkpoint) -> Evaluator:
        """The merge's own, unless it has other layers, widths or tokens than this parent."""
        tokens = read_vocabulary(merge)
        realigned = any(tokens.get(row, token) != token for row, token in read_vocabulary(parent).items())
        if realigned or _shapes(parent) != _shapes(merge):
            return open_evaluator(parent, EvaluatorOptions(), self._device)
        return self._evaluator

    def _score(self, model: Checkpoint, evaluator: Evaluator) -> _Result:
        evaluator.load(model)
        prepared = [
            prepare(evaluator, read_audio(one, evaluator.sample_rate), one.language) for one in self._utterances
        ]
        texts = [transcript.text for transcript in transcribe_within_memory(evaluator, prepared)]
        pairs = zip(self._utterances, texts, strict=True)
        edits = [score(one.text, text, (), plain, one.language).characters for one, text in pairs]
        lengths = [len(plain(text)) for text in texts]
        return _Result(
            public_name(model.label),
            cer=sum(min(one.errors, one.length) for one in edits) / sum(one.length for one in edits),
            empty=lengths.count(0),
            runaway=sum(n > _RUNAWAY[0] * one.length + _RUNAWAY[1] for n, one in zip(lengths, edits, strict=True)),
        )


def _compare(ours: _Result, parents: Iterator[_Result], clips: int) -> tuple[list[_Result], str | None]:
    """Takes as few parents as will do, since each costs a decoding. Returns those, and the failure if any."""
    if 2 * ours.empty > clips:
        return [], f"the merge's transcript is empty for {ours.empty} of {clips} clips."
    if 2 * ours.runaway > clips:
        failure = f"the merge's transcript runs away for {ours.runaway} of {clips} clips."
        theirs = list(parents)
        if len(theirs) < 2 or any(2 * one.runaway <= clips for one in theirs):
            return theirs, failure
        _log.warning(f"WARNING: {failure} So does every parent's, so these clips cannot judge the merge.")
        return theirs, None
    theirs = []
    for parent in parents:
        theirs.append(parent)
        if ours.cer <= _FAR_WORSE[0] * parent.cer + _FAR_WORSE[1]:
            return theirs, None
    if not theirs:
        return [], None
    errors = f"{ours.cer:.0%} of the characters of {clips} clips"
    return theirs, f"the merge gets {errors} wrong, and its worst parent {max(one.cer for one in theirs):.0%}."


def _shapes(model: Checkpoint) -> dict[str, tuple[int, ...]]:
    return {name: model.info(name).shape for name in (*model.tensors, *model.ties)}


def _evaluator_as_written(model: Checkpoint, device: str) -> Evaluator:
    """An evaluator reads the tokenizer from a folder, and that of aligned vocabularies lies in none yet."""
    if not any(isinstance(content, bytes) for content in model.companions().values()):
        return open_evaluator(model, EvaluatorOptions(), device)
    with tempfile.TemporaryDirectory(prefix="evomerge") as scratch:
        written = View(model)
        written.folder = Path(scratch)
        for name, content in model.companions().items():
            (written.folder / name).write_bytes(content if isinstance(content, bytes) else content.read_bytes())
        write_json(written.folder / "config.json", model.config)
        return open_evaluator(written, EvaluatorOptions(), device)
