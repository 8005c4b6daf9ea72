"""A data set that has been checked against an evaluator, and is ready to be scored."""

import hashlib
from pathlib import Path
from typing import Any

from evomerge.errors import InputError
from evomerge.evaluation import pieces
from evomerge.evaluation.counts import Scored, score
from evomerge.evaluation.evaluator import Evaluator, Transcript
from evomerge.evaluation.normalizers import Normalizer
from evomerge.files import hash_values
from evomerge.speech.audio import Waveform, read_audio
from evomerge.speech.nemo import read_manifest
from evomerge.speech.utterance import Utterance


class SpeechSet:
    def __init__(self, path: Path, language: str | None, evaluator: Evaluator, normalize: Normalizer) -> None:
        """Every clip is read once here, so that a bad one is found before any decoding."""
        self.utterances = read_manifest(path, language)
        self._evaluator, self.normalize = evaluator, normalize
        self.lengths = [len(normalize(utterance.text)) for utterance in self.utterances]
        self.wordless = not any(self.lengths)
        """Such a set, of noise say, has no words to divide by. Its rate is that of insertions to clips."""

        self.clips = [hash_audio(checked_audio(utterance, evaluator)) for utterance in self.utterances]
        """A hash of each one's samples, wherever its file lies."""

        self.digest = hash_values(self.clips, [(utterance.text, utterance.language) for utterance in self.utterances])

    def __len__(self) -> int:
        return len(self.utterances)

    def prepare(self, index: int) -> Any:
        utterance = self.utterances[index]
        return pieces.prepare(self._evaluator, checked_audio(utterance, self._evaluator), utterance.language)

    def score(self, index: int, transcript: Transcript) -> Scored:
        scored = score(self.utterances[index].text, transcript.text, transcript.tokens, self.normalize)
        return scored.per_clip() if self.wordless else scored


def checked_audio(utterance: Utterance, evaluator: Evaluator) -> Waveform:
    try:
        evaluator.check_language(utterance.language)
    except InputError as error:
        raise InputError(f"{utterance.place}: {error}") from None
    return read_audio(utterance, evaluator.sample_rate)


def hash_audio(audio: Waveform) -> str:
    return hashlib.sha256(audio.tobytes()).hexdigest()
