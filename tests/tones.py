"""A toy recogniser of tones, decoded by the script in the docs. Each fine-tune knows half of the words."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import soundfile
from safetensors.numpy import save_file

GUIDE = (Path(__file__).parents[1] / "docs" / "guides/command.md").read_text()
BINS = {"do": 10, "ré": 20, "mi": 30, "fa": 40}
HALVES = {"low": ["do", "ré"], "high": ["mi", "fa"]}


def first_block(language):
    return re.search(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)[1]


def sung(words):
    time = np.arange(1600) / 320
    notes = [np.pad(0.5 * np.sin(2 * np.pi * BINS[word] * time), (0, 640)) for word in words]
    return np.concatenate(notes).astype(np.float32)


def save_tones(folder):
    """The guide's study, with all that it names. A soup of the fine-tunes hears nothing; their sum hears all."""
    (folder / "decode.py").write_text(first_block("python"))
    (folder / "words.txt").write_text(" ".join(BINS), encoding="utf-8")
    for name, known in {"base": [], **HALVES}.items():
        weight = np.zeros((1 + len(BINS), 161), np.float32)
        for word in known:
            weight[1 + list(BINS).index(word), BINS[word]] = 1
        bias = np.array([50] + [0] * len(BINS), np.float32)
        save_file({"head.weight": weight, "head.bias": bias}, folder / f"{name}.safetensors")
    for name, words in HALVES.items():
        (folder / name).mkdir()
        for split, lengths in {"dev": range(1, 5), "test": range(5, 8)}.items():
            rows = [{"audio_filepath": f"{n}.wav", "text": " ".join((words * 4)[:n])} for n in lengths]
            for row in rows:
                soundfile.write(folder / name / row["audio_filepath"], sung(row["text"].split()), 16000)
            (folder / name / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "study.yaml").write_text(first_block("yaml").replace("[python,", f"[{json.dumps(sys.executable)},"))
    return folder
