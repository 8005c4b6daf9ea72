"""Small real models and data sets, made on the spot."""

import json
import shutil
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import WhisperConfig, WhisperForConditionalGeneration, WhisperProcessor

import evomerge
from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge.evaluation.normalizers import plain
from evomerge.evaluation.speech_set import SpeechSet
from evomerge.files import hash_file, hash_values

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
DEMO = ROOT / "evomerge" / "demo_data"
WHISPER = "openai/whisper-tiny"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference material is absent")

merge_anyway = partial(evomerge.merge, strict=False)
"""For tests of arithmetic and layout, whose models are made up apart and would be refused as unrelated."""


@cache
def whisper_files():
    return Path(snapshot_download(WHISPER, allow_patterns=["*.json", "merges.txt"]))


def save_whisper(folder, seed=0, files=None, **changes):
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


def save_fine_tune(base, folder, seed, scale=0.15):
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


_PROCESSORS = {}


def stock_processor(model):
    """Loading one takes a second, so folders with the same files share it."""
    others = ("config.json", "generation_config.json", "evomerge.json")
    files = [file for file in sorted(Path(model).glob("*")) if file.suffix in (".json", ".txt")]
    key = hash_values({file.name: hash_file(file) for file in files if file.name not in others} or str(model))
    if key not in _PROCESSORS:
        _PROCESSORS[key] = WhisperProcessor.from_pretrained(model)
    return _PROCESSORS[key]


def stock_transcripts(model, manifest, language, max_new_tokens, **options):
    """What Transformers alone makes of a manifest's clips, which must be at 16 kHz. `options` go to `generate`."""
    processor = stock_processor(model)
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    audio = [soundfile.read(manifest.parent / row["audio_filepath"], dtype="float32")[0] for row in rows]
    features = processor.feature_extractor(audio, sampling_rate=16000, return_tensors="pt").input_features
    whisper = WhisperForConditionalGeneration.from_pretrained(model, dtype="float32")
    task = {"language": language, "task": "transcribe"} if whisper.generation_config.is_multilingual else {}
    tokens = whisper.generate(features, max_new_tokens=max_new_tokens, **task, **options)
    return processor.batch_decode(tokens, skip_special_tokens=True)


class Listener:
    """An evaluator with a model loaded and a manifest's clips prepared."""

    def __init__(self, model, manifest, language, max_new_tokens, reference=None, device="cpu", **options):
        load, options = ModelLoader(), EvaluatorOptions(max_new_tokens=max_new_tokens, **options)
        self.evaluator = open_evaluator(load(str(reference or model)), options, device)
        self.evaluator.load(load(str(model)))
        data = SpeechSet(manifest, language, self.evaluator, plain)
        self.prepared = [data.prepare(index) for index in range(len(data))]

    def hear(self, drafts=None):
        return self.evaluator.transcribe(self.prepared, drafts or [()] * len(self.prepared))

    def texts(self):
        return [transcript.text for transcript in self.hear()]


def save_study(family, folder):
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


def merge_tensors(folder, method, models, base=None, per_model=None, **recipe):
    """Merge dictionaries of tensors, through real files. `per_model` gives each parameter one value for each model."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    entries = []
    for index, tensors in enumerate(models):
        save_file(tensors, folder / f"{index}.safetensors")
        parameters = {name: values[index] for name, values in (per_model or {}).items()}
        entries.append({"model": str(folder / f"{index}.safetensors"), "parameters": parameters})
    if base is not None:
        save_file(base, folder / "base.safetensors")
        recipe["base_model"] = str(folder / "base.safetensors")
    return weights(merge_anyway({"merge_method": method, "models": entries, **recipe}, folder / "out"))


def record(folder):
    return json.loads((folder / "evomerge.json").read_text())


def same_files(a, b):
    """But for the record and the card, which tell how each was made."""
    told = ("evomerge.json", "README.md")
    first, second = ({f.name: f.read_bytes() for f in one.iterdir() if f.name not in told} for one in (a, b))
    return first == second


def edited(study, folder, old, new):
    """A copy of a study file with one change."""
    assert old in study.read_text()
    (folder / "study.yaml").write_text(study.read_text().replace(old, new))
    return folder / "study.yaml"
