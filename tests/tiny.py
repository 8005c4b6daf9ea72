"""Small real models and data sets, made on the spot."""

import json
import tempfile
from functools import partial
from pathlib import Path

import pytest
from safetensors.torch import save_file

import evomerge
from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge.evaluation.normalizers import plain
from evomerge.evaluation.speech_set import SpeechSet
from experiments.tiny_whisper import (  # noqa: F401
    WHISPER,
    save_clips,
    save_fine_tune,
    save_study,
    save_whisper,
    stock_processor,
    stock_transcripts,
    weights,
    whisper_files,
)

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
DEMO = ROOT / "evomerge" / "demo_data"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference material is absent")

merge_anyway = partial(evomerge.merge, strict=False)
"""For tests of arithmetic and layout, whose models are made up apart and would be refused as unrelated."""


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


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
