"""Transcribing audio that has no references, as the rows of a NeMo manifest."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.evaluation import pieces
from evomerge.evaluation.evaluator import Evaluator, in_batches
from evomerge.evaluation.speech_set import check_languages
from evomerge.speech.clips import Clips
from evomerge.speech.recordings import AudioFile
from evomerge.speech.utterance import Utterance


def manifest_rows(
    model: Checkpoint,
    evaluator: Evaluator,
    utterances: Sequence[Utterance],
    listener: Callable[[int, int], None] | None,
) -> Iterator[dict[str, Any]]:
    """Every clip is read once beforehand, so that a bad one does not end the work half way."""
    check_languages(utterances, evaluator)
    clips = Clips(utterances)
    clips.inspect_all()
    clips.refuse_faults()
    evaluator.load(model)
    for batch in in_batches(range(len(clips)), evaluator.batch_size):
        audio = {index: clips.read(index, evaluator.sample_rate) for index in batch}
        prepared = [pieces.prepare(evaluator, audio[index], utterances[index].language) for index in batch]
        for index, transcript in zip(batch, pieces.transcribe_within_memory(evaluator, prepared), strict=True):
            yield _row(utterances[index], clips.sounds[index].seconds, transcript.text.strip())
        if listener:
            listener(batch[-1] + 1, len(clips))


def _row(utterance: Utterance, seconds: float, text: str) -> dict[str, Any]:
    """Audio that is no plain file, or only some of its channels, is known by its id alone."""
    file = utterance.audio.found if isinstance(utterance.audio, AudioFile) and not utterance.channels else None
    is_part = bool(utterance.offset or utterance.duration)
    row = {
        "audio_filepath": file and os.path.abspath(file),
        "offset": utterance.offset if is_part else None,
        "duration": utterance.duration or round(seconds, 4),
        "text": text,
        "id": utterance.id,
        "lang": utterance.language,
        "speaker": utterance.speaker,
    }
    return {key: value for key, value in row.items() if value is not None}
