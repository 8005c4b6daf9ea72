"""Read a manifest as Whisper's input features and reference texts."""

import json
from pathlib import Path

import soundfile
import torch
from channels import RATE
from transformers import WhisperProcessor


def read_manifest(manifest: Path, processor: WhisperProcessor) -> tuple[torch.Tensor, list[str]]:
    rows = [json.loads(line) for line in manifest.read_text(encoding="utf-8").splitlines()]
    clips = (soundfile.read(manifest.parent / row["audio_filepath"], dtype="float32")[0] for row in rows)
    features = [processor(clip, sampling_rate=RATE, return_tensors="pt").input_features for clip in clips]
    return torch.cat(features), [row["text"] for row in rows]
