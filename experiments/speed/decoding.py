"""Our decoding without drafts against Transformers' `generate` at each batch size, from features to tokens.

python -m experiments.speed.decoding MODEL MANIFEST RESULT.json --language en --clips 16 --beams 1 5
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge.evaluation.pieces import transcribe
from evomerge.speech.audio import read_audio
from evomerge.speech.formats import read_data
from experiments.speed.records import processor, write_result

_RATE, _TOKENS = 16000, 96


def ours(model: str, audio: list[Any], language: str, beams: int) -> tuple[float, list[str]]:
    checkpoint = ModelLoader()(model)
    evaluator = open_evaluator(checkpoint, EvaluatorOptions(max_new_tokens=_TOKENS, beam_size=beams))
    evaluator.load(checkpoint)
    prepared = [evaluator.prepare(clip, language) for clip in audio]
    started = time.perf_counter()
    texts = [transcript.text for transcript in transcribe(evaluator, prepared)]
    return time.perf_counter() - started, texts


def stock(model: str, audio: list[Any], language: str, beams: int, size: int) -> tuple[float, list[str]]:
    network = WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32)
    for weight in network.parameters():
        weight.data = weight.data.clone()  # Or reading the mapped file would count against it.
    tools = WhisperProcessor.from_pretrained(model)
    features = tools(audio, sampling_rate=_RATE, return_tensors="pt").input_features
    started, texts = time.perf_counter(), []
    with torch.inference_mode():
        for batch in features.split(size):
            tokens = network.generate(batch, language=language, max_new_tokens=_TOKENS, num_beams=beams)
            texts += tools.batch_decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return time.perf_counter() - started, texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("manifest", type=Path)
    parser.add_argument("result", type=Path)
    parser.add_argument("--language", default="en")
    parser.add_argument("--clips", type=int, default=16)
    parser.add_argument("--beams", type=int, nargs="+", default=[1, 5])
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 4, 8, 16], help="of generate's batches")
    args = parser.parse_args()
    audio = [read_audio(clip, _RATE) for clip in read_data(args.manifest, args.language)[: args.clips]]
    result: dict[str, Any] = {"processor": processor(), "model": args.model, "clips": len(audio)}
    for beams in args.beams:
        seconds, texts = ours(args.model, audio, args.language, beams)
        runs = {size: stock(args.model, audio, args.language, beams, size) for size in args.sizes}
        result[f"{beams} beams"] = {
            "seconds": round(seconds, 1),
            "generate's seconds, by batch size": {size: round(run[0], 1) for size, run in runs.items()},
            "same transcripts": min(sum(map(str.__eq__, texts, run[1])) for run in runs.values()),
        }
        write_result(args.result, result)
    print(result)


if __name__ == "__main__":
    main()
