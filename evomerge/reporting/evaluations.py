"""One model's scores and its worst utterances, as text."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.cells import cell_len

from evomerge.reporting.tables import TextTable, percent

if TYPE_CHECKING:
    from evomerge.evaluation.single_model import Evaluation, SetScore, UtteranceErrors

_LABELS = ("said:  ", "heard: ", "       ")
_WORDLESS = "* It has no words: its rates are insertions per 100 utterances, and enter the mean only if all sets' do."


def score_table(model: str, evaluation: "Evaluation") -> TextTable:
    scores = evaluation.domains
    metrics = sorted({score.metric for score in scores.values()}, reverse=True)
    units = " or ".join({"wer": "words", "cer": "characters"}[metric] for metric in metrics)
    rows = [[name + "*" * (not score.words), *_cells(score)] for name, score in scores.items()]
    mean = ["mean", *[""] * (metrics == ["cer"]), percent(evaluation.mean)]
    notes = [_WORDLESS] * any(not score.words for score in scores.values())
    if len(metrics) > 1:
        by_character = ", ".join(name for name, score in scores.items() if score.metric == "cer")
        notes.append(f"The counts and the mean go by character for {by_character}.")
    header = ["data", "WER %", "CER %", "errors", "sub", "del", "ins", units, "utterances"]
    return TextTable(model, header, [*rows, mean], "\n".join(notes) or None)


def _cells(score: "SetScore") -> list[str]:
    edits, length = (score, score.words) if score.metric == "wer" else (score.characters, score.characters.length)
    counts = edits.errors, edits.substitutions, edits.deletions, edits.insertions, length, score.utterances
    return [percent(score.wer), percent(score.cer), *map(str, counts)]


def aligned_lines(utterance: "UtteranceErrors", width: int) -> Iterator[str]:
    """The reference over the hypothesis, and the kind of each error, folded at `width` terminal cells."""
    yield _printable(f"{utterance.data}, {utterance.id}: {utterance.errors} error{'s' * (utterance.errors != 1)}")
    lines = list(_LABELS)
    for pair in utterance.alignment:
        reference, hypothesis = map(_printable, (pair.said, pair.heard))
        size = max(cell_len(reference), cell_len(hypothesis), 1)
        if lines != list(_LABELS) and cell_len(lines[2]) + size > width:
            yield from map(str.rstrip, lines)
            lines = list(_LABELS)
        cells = reference or "*" * size, hypothesis or "*" * size, pair.mark
        lines = [line + cell + " " * (size + 1 - cell_len(cell)) for line, cell in zip(lines, cells, strict=True)]
    yield from map(str.rstrip, lines)


def _printable(text: str) -> str:
    return "".join(sign if sign.isprintable() else "\N{REPLACEMENT CHARACTER}" for sign in text)
