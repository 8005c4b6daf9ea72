"""Small random Whispers, their data and a study of them, for the fault benchmarks and the tests."""

import json
import shutil
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import WhisperConfig, WhisperForConditionalGeneration, WhisperProcessor

from evomerge.files import hash_file, hash_values

WHISPER = "openai/whisper-tiny"


@cache
def whisper_files() -> Path:
    return Path(snapshot_download(WHISPER, allow_patterns=["*.json", "merges.txt"]))


def save_whisper(folder: Path, seed: int = 0, files: Path | None = None, **changes: Any) -> Path:
    """A random Whisper, 16 wide and two layers deep, with the tokenizer and configs of `files` or of whisper-tiny."""
    files = files or whisper_files()
    sizes = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    heads = {"encoder_attention_heads": 1, "decoder_attention_heads": 1}
    config = WhisperConfig.from_pretrained(files, **{**sizes, **heads, "init_std": 0.3, **changes})
    torch.manual_seed(seed)
    WhisperForConditionalGeneration(config).save_pretrained(folder)
    for file in files.iterdir():
        if file.suffix in (".json", ".txt") and file.name != "config.json":
            shutil.copyfile(file, folder / file.name)
    return folder


def save_fine_tune(base: Path, folder: Path, seed: int, scale: float = 0.15) -> Path:
    """A copy of a model folder with noise on every weight."""
    shutil.copytree(base, folder)
    generator = torch.Generator().manual_seed(seed)
    tensors = {n: t + scale * torch.randn(t.shape, generator=generator) for n, t in sorted(weights(base).items())}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def weights(folder: Path) -> dict[str, torch.Tensor]:
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def save_clips(manifest: Path, texts: Iterable[str], seed: int = 0, **fields: Any) -> Path:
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


_PROCESSORS: dict[str, WhisperProcessor] = {}


def stock_processor(model: Path | str) -> WhisperProcessor:
    """Loading one takes a second, so folders with the same files share it."""
    others = ("config.json", "generation_config.json", "evomerge.json")
    files = [file for file in sorted(Path(model).glob("*")) if file.suffix in (".json", ".txt")]
    key = hash_values({file.name: hash_file(file) for file in files if file.name not in others} or str(model))
    if key not in _PROCESSORS:
        _PROCESSORS[key] = WhisperProcessor.from_pretrained(model)
    return _PROCESSORS[key]


def stock_transcripts(
    model: Path | str, manifest: Path, language: str | None, max_new_tokens: int, **options: Any
) -> list[str]:
    """What Transformers alone makes of a manifest's clips, which must be at 16 kHz. `options` go to `generate`."""
    processor = stock_processor(model)
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    audio = [soundfile.read(manifest.parent / row["audio_filepath"], dtype="float32")[0] for row in rows]
    features = processor.feature_extractor(audio, sampling_rate=16000, return_tensors="pt").input_features
    whisper = WhisperForConditionalGeneration.from_pretrained(model, dtype="float32")
    task = {"language": language, "task": "transcribe"} if whisper.generation_config.is_multilingual else {}
    tokens = whisper.generate(features, max_new_tokens=max_new_tokens, **task, **options)
    return processor.batch_decode(tokens, skip_special_tokens=True)


def save_study(family: Path, folder: Path) -> Path:
    """Each domain's references are one fine-tune's own transcripts, so that fine-tune is its perfect expert."""
    for seed, (domain, expert, split) in enumerate((d, e, s) for d, e in ["fa", "ib"] for s in ("dev", "test")):
        manifest = save_clips(folder / f"{domain}-{split}.jsonl", [""] * 5, seed)
        save_clips(manifest, stock_transcripts(family / expert, manifest, {"f": "fr", "i": "it"}[domain], 5), seed)
    (folder / "study.yaml").write_text(f"""\
base_model: {family}/base
models:
  a: {family}/a
  b: {family}/b
domains:
  fr: {{dev: {folder}/f-dev.jsonl, test: {folder}/f-test.jsonl, language: fr}}
  it: {{dev: {folder}/i-dev.jsonl, test: {folder}/i-test.jsonl, language: it, weight: 2}}
evaluator: {{max_new_tokens: 5}}
search: {{sample: 4, seed: 0}}
""")
    return folder / "study.yaml"
