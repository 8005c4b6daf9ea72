"""What one trial of the real loop costs: mergekit in memory, stock `generate`, and jiwer.

Every choice favours the loop. Features are computed beforehand, clips are batched by the length of their text, tensors
that no parent changed are not merged, and the batch size and dtype are the fastest found on this machine.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from time import perf_counter
from typing import Any

import baseline_space as space
import jiwer
import torch
import transformers
from mergekit.merge_methods.api import merge_state_dicts

from evomerge.evaluation.normalizers import NORMALIZERS
from evomerge.files import read_json, write_json
from evomerge.recipes.recipe import Recipe
from evomerge.speech.audio import read_audio
from evomerge.study.loaded import LoadedStudy

BATCH_SIZES = (8, 4, 16, 32)
"""The dtypes are compared at the first, and the others are tried with the faster dtype."""

Weights = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Clip:
    domain: str
    language: str | None
    text: str
    features: torch.Tensor


class Loop:
    def __init__(self, loaded: LoadedStudy) -> None:
        self._study = loaded.settings
        base = loaded.checkpoints["base"]
        self._folder = loaded.checkpoints.get("reference", base).folder
        self._processor = transformers.WhisperProcessor.from_pretrained(self._folder)
        parents = {name: loaded.checkpoints[name] for name in loaded.settings.models}
        self._base = {name: base.read(name).float() for name in base.tensors if name not in base.ties}
        changed = [
            name
            for name, tensor in self._base.items()
            if not all(torch.equal(parent.read(name).float(), tensor) for parent in parents.values())
        ]
        self._inputs = {
            model: {name: checkpoint.read(name).float() for name in changed}
            for model, checkpoint in {"base": base, **parents}.items()
        }
        extractor, self.clips = self._processor.feature_extractor, []
        for domain, data in loaded.data["dev"].items():
            for utterance in data.utterances:
                audio = read_audio(utterance, extractor.sampling_rate)
                features = extractor(audio, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features
                self.clips.append(Clip(domain, utterance.language, utterance.text, features[0]))
        self.clips.sort(key=lambda clip: (clip.language is None, len(clip.text)))

    def merge(self, parameters: space.Parameters) -> Weights:
        merged = {}
        for module in space.MODULES:
            inputs = {
                model: {name: tensor for name, tensor in held.items() if (".encoder." in name) == (module == "encoder")}
                for model, held in self._inputs.items()
            }
            settings = {
                kind: {model: parameters[f"{module}.{model}.{kind}"] for model in self._study.models}
                for kind in ("weight", "density")
            }
            if inputs["base"]:
                shared = {"lambda": parameters[f"{module}.lambda"]}
                merged |= merge_state_dicts(inputs, "ties", base="base", parameters={**settings, **shared})
        return merged

    def open_model(self, dtype: str, merged: Weights) -> Any:
        model = transformers.WhisperForConditionalGeneration.from_pretrained(self._folder, dtype=getattr(torch, dtype))
        model.load_state_dict(self._base | merged, strict=False)
        return model

    @torch.inference_mode()
    def transcribe(self, model: Any, clips: Sequence[Clip], batch_size: int) -> list[str]:
        texts = []
        for known, group in groupby(clips, lambda clip: clip.language is not None):
            alike = list(group)
            for batch in (alike[start : start + batch_size] for start in range(0, len(alike), batch_size)):
                asked = {"language": [clip.language for clip in batch] if known else None, "task": "transcribe"}
                tokens = model.generate(
                    torch.stack([clip.features for clip in batch]).to(model.dtype),
                    max_new_tokens=self._study.evaluator.max_new_tokens,
                    num_beams=1,
                    **(asked if model.generation_config.is_multilingual else {}),
                )
                texts += self._processor.batch_decode(
                    tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
                )
        return texts

    def rates(self, texts: Sequence[str]) -> dict[str, float]:
        normalize, rates = NORMALIZERS[self._study.evaluator.normalizer], {}
        for name, domain in self._study.domains.items():
            pairs = [(clip.text, text) for clip, text in zip(self.clips, texts, strict=True) if clip.domain == name]
            if pairs:
                sides = ([normalize(text) for text in side] for side in zip(*pairs, strict=True))
                rates[name] = getattr(jiwer, domain.metric or "wer")(*sides)
        return rates


def tune(loop: Loop, merged: Weights) -> list[dict[str, Any]]:
    """Settings with their times, the fastest first. They are tried on the clips of middling length."""
    first = max(0, (len(loop.clips) - max(BATCH_SIZES)) // 2)
    clips = loop.clips[first : first + max(BATCH_SIZES)]

    def measure(dtype: str, batch_size: int) -> dict[str, Any]:
        model = loop.open_model(dtype, merged)
        loop.transcribe(model, clips[:1], 1)
        started = perf_counter()
        loop.transcribe(model, clips, batch_size)
        return {"dtype": dtype, "batch_size": batch_size, "seconds_per_clip": (perf_counter() - started) / len(clips)}

    dtypes = ["float32", "bfloat16"] if torch.cpu._is_avx512_bf16_supported() else ["float32"]
    tried = [measure(dtype, BATCH_SIZES[0]) for dtype in dtypes]
    dtype = min(tried, key=lambda setting: setting["seconds_per_clip"])["dtype"]
    tried += [measure(dtype, batch_size) for batch_size in BATCH_SIZES[1:]]
    return sorted(tried, key=lambda setting: setting["seconds_per_clip"])


def price(loaded: LoadedStudy, replay: Path, out: Path, threads: int) -> None:
    """Times the replay's best trial, since poor candidates are slower: they repeat themselves up to the token limit."""
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    trial = min(read_json(replay)["trials"], key=lambda trial: trial["value"])
    loop = Loop(loaded)
    merged = loop.merge(trial["parameters"])
    ours = loaded.engine.build(Recipe.parse(space.recipe(list(loaded.settings.models), trial["parameters"])))
    # A few differ, where equal magnitudes lie on both sides of a density's cut.
    differing = sum(int(((ours.read(name) - tensor).abs() > 1e-6).sum()) for name, tensor in merged.items())
    tried = tune(loop, merged)
    model = loop.open_model(tried[0]["dtype"], {})

    started = perf_counter()
    model.load_state_dict(loop.merge(trial["parameters"]), strict=False)
    built = perf_counter()
    rates = loop.rates(loop.transcribe(model, loop.clips, tried[0]["batch_size"]))
    ended = perf_counter()

    agreement = {
        "trial": trial["number"],
        "dev": rates,
        "replay_dev": trial["dev"],
        "mean": loaded.objective.value(rates),
        "replay_mean": trial["mean"],
        "largest_rate_difference": max(abs(rate - trial["dev"][name]) for name, rate in rates.items()),
        "merged_weights": sum(tensor.numel() for tensor in merged.values()),
        "differing_weights": differing,
    }
    record = {
        "seconds_per_trial": ended - started,
        "merge_seconds": built - started,
        "score_seconds": ended - built,
        "dtype": tried[0]["dtype"],
        "batch_size": tried[0]["batch_size"],
        "clips": len(loop.clips),
        "threads": threads,
        "tried": tried,
        "agreement": agreement,
        "versions": {name: version(name) for name in ("mergekit", "transformers", "torch", "jiwer")},
    }
    write_json(out, record)
    print(f"{ended - started:.1f} s a trial. Mean dev rate {agreement['mean']:.4f}; in the replay {trial['mean']:.4f}.")
