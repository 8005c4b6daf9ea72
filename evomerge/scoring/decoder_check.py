"""Noticing that a decoder which is another program has changed between a run and its resumption.

No fingerprint covers such a program, which may read any file and call any other. So a run notes the code that can be
seen, and what the program makes of a few clips.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.errors import InputError, RunError
from evomerge.evaluation.evaluator import Evaluator, RunsProgram
from evomerge.evaluation.pieces import transcribe
from evomerge.evaluation.speech_set import SpeechSet
from evomerge.files import hash_file, read_json, write_json
from evomerge.workers.retries import Attempts, diagnose

_CLIPS = 16
_REPEATS = 2
"""A decoder may dither. A clip counts as changed only if so many more calls give it the same new text."""

_REMEDY = "Restore the decoder to resume the run, or use another --out."


class DecoderRecord(BaseModel):
    """`decoder.json`."""

    format: Literal[1] = 1
    code: dict[str, str]
    """The hash of each file."""

    transcripts: dict[str, dict[str, str]] = {}
    """By the fingerprint of a model, then by the hash of a clip."""


def check_decoder(
    run: Path, evaluator: Evaluator, reference: Checkpoint, parents: Sequence[Checkpoint], dev: Sequence[SpeechSet]
) -> None:
    """Refuse a decoder other than the one that made the run's scores. A run that has no record of it gets one."""
    if not isinstance(evaluator, RunsProgram):
        return
    file = run / "decoder.json"
    code = {name: hash_file(path) for name, path in evaluator.code_files().items()}
    has_scores = any(run.glob("utterances/*.jsonl"))
    record = _read(file) if has_scores and file.exists() else DecoderRecord(code=code)
    if changed := [name for name, digest in record.code.items() if code.get(name) != digest]:
        raise InputError(f"{run} was scored with other code of the decoder: {', '.join(changed[:6])}. {_REMEDY}")

    clips = _first_clips(dev)
    decoder = copy(evaluator)  # Its scratch files go when it does.
    # Each parent, since one may be deaf to all but its own domain.
    for model in [parent for parent in parents if _shapes(parent) == _shapes(reference)] or [reference]:
        hypotheses = _decode(decoder, model, clips)
        known = record.transcripts.setdefault(model.fingerprint, hypotheses)
        differing = [clip for clip, text in hypotheses.items() if known.get(clip, text) != text]
        for _ in range(_REPEATS):
            again = _decode(decoder, model, clips) if differing else {}
            differing = [clip for clip in differing if again[clip] == hypotheses[clip]]
        if differing:
            raise InputError(
                f"{run} was scored by a decoder that has changed since: with {model.label}, a clip that gave "
                f"{known[differing[0]]!r:.60} gives {hypotheses[differing[0]]!r:.60}. {_REMEDY}"
            )
    write_json(file, record.model_dump())


def _read(file: Path) -> DecoderRecord:
    try:
        return DecoderRecord.model_validate(read_json(file))
    except ValidationError:
        raise InputError(f"{file} is damaged, or from a newer evomerge. Restore it, or upgrade.") from None


def _first_clips(dev: Sequence[SpeechSet]) -> dict[str, Any]:
    """Prepared, by their hashes. The domains take turns."""
    places = ([(data, index) for index in range(min(len(data), _CLIPS))] for data in dev)
    in_turn = filter(None, chain.from_iterable(zip_longest(*places)))
    return {data.clips.digest(index): data.prepare(index) for data, index in islice(in_turn, _CLIPS)}


def _shapes(model: Checkpoint) -> dict[str, tuple[int, ...]]:
    return {name: tuple(info.shape) for name, info in model.tensors.items()}


def _decode(decoder: Evaluator, model: Checkpoint, clips: Mapping[str, Any]) -> dict[str, str]:
    """In the same batch every time, since a clip's text may depend on the padding."""
    decoder.load(model)
    attempts = Attempts(len(clips))
    while True:
        try:
            transcripts = transcribe(decoder, list(clips.values()), at_once=attempts.at_once)
            return {clip: transcript.text for clip, transcript in zip(clips, transcripts, strict=True)}
        except RunError as error:
            if not attempts.allow_another(diagnose(error)[0]):
                raise RunError(f"{model.label} could not be decoded: {error}") from None
