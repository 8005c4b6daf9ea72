"""Synthesise every sentence of each domain with its Piper voice, into WORK/<domain>/clean/<split>.npz."""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
import soxr
from huggingface_hub import hf_hub_download
from piper import PiperVoice

from experiments.demo.channels import RATE
from experiments.demo.domains import DOMAINS
from experiments.demo.sentences import draw_splits

VOICES = "rhasspy/piper-voices"


def load_voice(name: str, seed: int) -> PiperVoice:
    locale, speaker, quality = name.split("-")
    stem = f"en/{locale}/{speaker}/{quality}/{name}"
    # Piper samples inside the ONNX graph, which takes its seed when it is loaded.
    onnxruntime.set_seed(seed)
    return PiperVoice.load(hf_hub_download(VOICES, f"{stem}.onnx"), hf_hub_download(VOICES, f"{stem}.onnx.json"))


def speak(voice: PiperVoice, sentence: str) -> np.ndarray:
    audio = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(sentence)])
    return soxr.resample(audio, voice.config.sample_rate, RATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--domains", nargs="+", choices=DOMAINS, default=list(DOMAINS))
    args = parser.parse_args()
    for name in args.domains:
        domain = DOMAINS[name]
        voice = load_voice(domain.voice, domain.seed)
        folder = args.work / name / "clean"
        folder.mkdir(parents=True, exist_ok=True)
        for split, sentences in draw_splits(name, domain.seed).items():
            np.savez(folder / f"{split}.npz", **{sentence: speak(voice, sentence) for sentence in sentences})
            print(f"{name} {split}: {len(sentences)} sentences", flush=True)


if __name__ == "__main__":
    main()
