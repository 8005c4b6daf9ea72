"""A study whose scorer only sleeps, so that what is left is the cost of the search itself.

Its models are a few small matrices. A word is misheard with a chance that grows with the distance from the domain's own
expert, and each candidate adds noise of its own, so that races last as they do on speech.
"""

import json
import os
import random
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile
import torch
from safetensors.torch import save_file

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.config.documents import format_yaml
from evomerge.evaluation.evaluator import EvaluatorOptions, Transcript

_NAMES = [f"{part}.layers.{layer}.fc1.weight" for part in ("encoder", "decoder") for layer in range(2)]
_DOMAINS, _WORDS, _RATE = 4, 8, 4000
_WAVERING = 0.05
"""Of a word's difficulty, from one candidate to the next."""


def _weights(seed: int) -> torch.Tensor:
    return torch.randn(len(_NAMES), 8, 8, generator=torch.Generator().manual_seed(seed))


def _expert(domain: int) -> torch.Tensor:
    return _weights(100) + 0.1 * (_weights(domain) + _weights(101))


class Sleeper:
    """`decoding` has the `seconds` between which a batch takes, the `batch_size`, and a `log` of the sleeps."""

    takes = ("decoding",)
    sample_rate, longest_clip, fingerprint = _RATE, 30.0, "sleeper"

    def __init__(self, reference: Checkpoint, options: EvaluatorOptions, device: str) -> None:
        self._seconds, self.batch_size, self._log = (options.decoding[key] for key in ("seconds", "batch_size", "log"))

    @staticmethod
    def accepts(reference: Checkpoint) -> bool:
        return False

    def check_language(self, language: str | None) -> None:
        """It is the domain's number."""

    def prepare(self, audio: np.ndarray, language: str) -> tuple[int, int]:
        return int(language), zlib.crc32(audio.tobytes())

    def load(self, candidate: Checkpoint) -> None:
        weights = torch.stack([candidate.read(name) for name in _NAMES])
        self._chances = [float((weights - _expert(domain)).square().mean()) * 25 for domain in range(_DOMAINS)]
        self._seed = zlib.crc32(weights.numpy().tobytes())

    def transcribe(self, prepared: Sequence[tuple[int, int]], drafts: object) -> list[Transcript]:
        started = time.time()
        time.sleep(random.uniform(*self._seconds))
        with open(self._log, "a") as file:
            file.write(f"{os.getpid()} {self._seed}:{prepared[0][1]} {started} {time.time()}\n")
        return [Transcript(self._heard(*clip), ()) for clip in prepared]

    def _heard(self, domain: int, clip: int) -> str:
        ease = np.random.default_rng(clip).random(_WORDS)
        ease += np.random.default_rng([clip, self._seed]).normal(0, _WAVERING, _WORDS)
        return " ".join(np.where(ease < self._chances[domain], "no", "yes"))


def write_study(folder: Path, seconds: Sequence[float], batch_size: int, **search: object) -> Path:
    """Four domains of 64 utterances, like the study of real speech. `folder` must be on PYTHONPATH, for the plug-in."""
    (package := folder / "sleeper-1.dist-info").mkdir(parents=True, exist_ok=True)
    (package / "METADATA").write_text("Name: sleeper\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[evomerge.evaluators]\nsleeper = experiments.cluster.sleeper:Sleeper\n")
    save_file(dict(zip(_NAMES, map(torch.clone, _weights(100)), strict=True)), folder / "base.safetensors")
    generator = np.random.default_rng(0)
    for domain in range(_DOMAINS):
        save_file(dict(zip(_NAMES, map(torch.clone, _expert(domain)), strict=True)), folder / f"{domain}.safetensors")
        rows = [{"audio_filepath": f"{domain}-{clip}.wav", "text": "yes " * _WORDS} for clip in range(64)]
        for row in rows:
            soundfile.write(folder / row["audio_filepath"], generator.uniform(-1, 1, 400), _RATE)
        (folder / f"{domain}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    decoding = {"seconds": list(seconds), "batch_size": batch_size, "log": str(folder / "sleeps")}
    study = {
        "base_model": "base.safetensors",
        "models": {f"m{domain}": f"{domain}.safetensors" for domain in range(_DOMAINS)},
        "domains": {f"d{domain}": {"dev": f"{domain}.jsonl", "language": str(domain)} for domain in range(_DOMAINS)},
        "evaluator": {"kind": "sleeper", "decoding": decoding},
        "baselines": ["base"],
        "search": search,
    }
    (folder / "study.yaml").write_text(format_yaml(study))
    return folder / "study.yaml"
