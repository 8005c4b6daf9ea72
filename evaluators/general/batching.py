"""Finding a way to decode several clips together that gives each what it would get alone.

Padding changes the outputs of some encoders, such as Moonshine's and Granite's. No list of them would stay true, so
each way is tried on the model at hand.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from evomerge.errors import is_out_of_memory

from .architecture import Architecture, Options, Written
from .processing import Inputs

_TOLERANCE = 2e-4
"""As a share of the largest logit. Rounding in float32 stays well below it."""


class Batching(NamedTuple):
    """How the clips of a batch are decoded."""

    encodes_apart: bool
    """Whether each clip is encoded alone. Its encoding can then be kept for other candidates."""

    together: bool


ALONE = Batching(encodes_apart=False, together=False)


def choose_batching(architecture: Architecture, clips: Sequence[Inputs], options: Options, device: str) -> Batching:
    """`clips` differ in length, and the `options` end decoding soon. A GPU is best used on padded audio."""
    expected = [_decoded(architecture, [clip], False, options) for clip in clips]
    for encodes_apart in (True, False) if device == "cpu" else (False, True):
        try:
            written, logits = _decoded(architecture, clips, encodes_apart, options)
            if all(_agrees(architecture, written[row], logits[row], *alone) for row, alone in enumerate(expected)):
                return Batching(encodes_apart, together=True)
        except Exception as error:  # A model that is built otherwise can raise anything.
            if is_out_of_memory(error):
                raise
    return ALONE


def _decoded(
    architecture: Architecture, clips: Sequence[Inputs], encodes_apart: bool, options: Options
) -> tuple[list[Written], list[list[Tensor]]]:
    """With each clip's logits in each call of the model."""
    encodings = architecture.encode(clips, options) if encodes_apart else None
    calls: list[Tensor] = []
    with architecture.model.register_forward_hook(lambda _, __, output: calls.append(output.logits.clone())):
        written = architecture.generate(clips, encodings, options)
    if all(len(call) == 1 for call in calls) and len(calls) == len(clips):  # Each clip has had a call of its own.
        return written, [[call[0]] for call in calls]
    return written, [[call[row] for call in calls] for row in range(len(clips))]


def _agrees(
    architecture: Architecture,
    written: Written,
    logits: Sequence[Tensor],
    alone: Sequence[Written],
    logits_alone: Sequence[Sequence[Tensor]],
) -> bool:
    pairs = [architecture.compared(*pair) for pair in zip(logits, logits_alone[0], strict=False)]
    are_close = all(torch.allclose(ours, theirs, 0, _TOLERANCE * float(theirs.abs().max())) for ours, theirs in pairs)
    return bool(pairs) and are_close and written == alone[0]
