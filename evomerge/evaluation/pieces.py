"""Clips of any length. An evaluator gets only pieces that it can take whole, and their transcripts are joined."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from evomerge.errors import InputError, is_out_of_memory
from evomerge.evaluation.evaluator import Evaluator, Proxy, SupportsProxies, Transcript, in_batches, release
from evomerge.speech.audio import Waveform
from evomerge.speech.pauses import split_at_pauses
from evomerge.tensors.keeping import release_free_pages

_BREAK = -1
"""Stands between the tokens of two pieces."""


@dataclass(frozen=True)
class _Long:
    """A clip that was prepared in several pieces."""

    pieces: list[Any]


def prepare(evaluator: Evaluator, audio: Waveform, language: str | None) -> Any:
    cut = split_at_pauses(audio, evaluator.sample_rate, evaluator.longest_clip)
    pieces = [evaluator.prepare(piece, language) for piece in cut]
    return _Long(pieces) if len(pieces) > 1 else pieces[0]


def pieces_of(prepared: Any) -> list[Any]:
    return prepared.pieces if isinstance(prepared, _Long) else [prepared]


def transcribe(
    evaluator: Evaluator,
    prepared: Sequence[Any],
    drafts: Sequence[Sequence[int]] | None = None,
    proxy: Proxy | None = None,
    at_once: int | None = None,
) -> list[Transcript]:
    """With no proxy, at full fidelity."""
    clips = list(map(pieces_of, prepared))
    pieces = [piece for clip in clips for piece in clip]
    parts = [
        part
        for clip, draft in zip(clips, drafts or [()] * len(clips), strict=True)
        for part in _parts(draft, len(clip))
    ]
    transcripts: list[Transcript] = []
    for batch in zip(*(in_batches(items, at_once or evaluator.batch_size) for items in (pieces, parts)), strict=True):
        if proxy:
            assert isinstance(evaluator, SupportsProxies)
            transcripts += evaluator.screen(batch[0], batch[1], proxy)
        else:
            transcripts += evaluator.transcribe(*batch)
    if len(transcripts) != len(pieces) or not all(isinstance(one, Transcript) for one in transcripts):
        raise InputError(f"{type(evaluator).__name__} must return a list with one `Transcript(text)` for each clip.")
    following = iter(transcripts)
    return [_joined(list(islice(following, len(clip)))) for clip in clips]


def transcribe_within_memory(evaluator: Evaluator, prepared: Sequence[Any]) -> list[Transcript]:
    """For work outside a pool, which would otherwise halve the batch itself when memory runs out."""
    at_once = evaluator.batch_size
    while True:
        try:
            return transcribe(evaluator, prepared, at_once=at_once)
        except Exception as error:
            if at_once == 1 or not is_out_of_memory(error):
                raise
        at_once //= 2
        release(evaluator)
        release_free_pages()


def _parts(draft: Sequence[int], count: int) -> list[Sequence[int]]:
    breaks = [index for index, token in enumerate(draft) if token == _BREAK]
    if len(breaks) != count - 1:
        return [()] * count
    return [draft[start + 1 : end] for start, end in zip([-1, *breaks], [*breaks, len(draft)], strict=True)]


def _joined(transcripts: Sequence[Transcript]) -> Transcript:
    if len(transcripts) == 1:
        return transcripts[0]
    tokens = [token for transcript in transcripts for token in (_BREAK, *transcript.tokens)]
    return Transcript(" ".join(filter(None, (one.text.strip() for one in transcripts))), tuple(tokens[1:]))
