"""Small real models and data sets, made on the spot."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import WhisperConfig, WhisperForConditionalGeneration

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
DEMO = ROOT / "evomerge" / "demo_data"
WHISPER = "openai/whisper-tiny"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference material is absent")


@cache
def whisper_files():
    return Path(snapshot_download(WHISPER, allow_patterns=["*.json", "merges.txt"]))


def save_whisper(folder, seed=0, **changes):
    """A random Whisper, 16 wide and two layers deep, with whisper-tiny's tokenizer and generation config."""
    sizes = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    heads = {"encoder_attention_heads": 1, "decoder_attention_heads": 1}
    config = WhisperConfig.from_pretrained(whisper_files(), **{**sizes, **heads, "init_std": 0.3, **changes})
    torch.manual_seed(seed)
    WhisperForConditionalGeneration(config).save_pretrained(folder)
    for file in whisper_files().iterdir():
        if file.suffix in (".json", ".txt") and file.name != "config.json":
            shutil.copyfile(file, folder / file.name)
    return folder


def save_fine_tune(base, folder, seed, scale=0.05):
    """A copy of a model folder with noise on every weight."""
    shutil.copytree(base, folder)
    generator = torch.Generator().manual_seed(seed)
    tensors = {n: t + scale * torch.randn(t.shape, generator=generator) for n, t in sorted(weights(base).items())}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def weights(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def save_clips(manifest, texts, seed=0, **fields):
    """A manifest of half-second noises with these transcripts."""
    manifest.parent.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(seed)
    rows = []
    for index, text in enumerate(texts):
        name = f"{manifest.stem}-{index}.wav"
        soundfile.write(manifest.parent / name, generator.normal(0, 0.1, 8000), 16000)
        rows.append({"audio_filepath": name, "duration": 0.5, "text": text, **fields})
    manifest.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return manifest
