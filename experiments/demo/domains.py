"""The demo's domains: who speaks each one, and through what."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from experiments.demo import channels

BASE_MODEL = "openai/whisper-tiny"


@dataclass(frozen=True)
class Domain:
    voice: str
    channel: Callable[[np.ndarray, np.random.Generator], np.ndarray]
    seed: int


DOMAINS = {
    "pharmacy": Domain("en_US-ljspeech-medium", channels.tiled_room, seed=1),
    "radio": Domain("en_US-john-medium", channels.airband, seed=2),
    "birding": Domain("en_GB-cori-high", channels.windy_field, seed=3),
}
