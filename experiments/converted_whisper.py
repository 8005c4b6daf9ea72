"""Compare an exported Whisper's transcripts with those of its CTranslate2 conversion, as faster-whisper runs it.

    pip install faster-whisper
    python -m experiments.converted_whisper STUDY MODEL RESULT.json

It takes the first clips of each of the study's dev sets. They must have a language, and last under 30 seconds.
"""

import argparse
import tempfile
from importlib.metadata import version
from pathlib import Path
from statistics import fmean

from ctranslate2.converters import TransformersConverter
from faster_whisper import WhisperModel

from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation import pieces
from evomerge.evaluation.counts import pool
from evomerge.evaluation.evaluator import Transcript, open_evaluator
from evomerge.evaluation.speech_set import SpeechSet
from evomerge.speech.audio import read_audio
from evomerge.study.loaded import LoadedStudy
from experiments.speed.records import write_result


def converted_text(model: WhisperModel, data: SpeechSet, index: int, beams: int) -> str:
    utterance = data.utterances[index]
    segments, _ = model.transcribe(
        read_audio(utterance, 16000),
        language=utterance.language,
        beam_size=beams,
        without_timestamps=True,
        temperature=0,
    )
    return "".join(segment.text for segment in segments)


def mean_wer(sets: list[SpeechSet], texts: list[list[str]]) -> float:
    rates = [
        pool((data.score(index, Transcript(text, ())) for index, text in enumerate(own)), "wer").rate
        for data, own in zip(sets, texts, strict=True)
    ]
    return round(fmean(rates), 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("study", "model", "result"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--clips", type=int, default=12, help="of each set")
    arguments = parser.parse_args()
    loaded, export = LoadedStudy(arguments.study, {}, "cpu"), ModelLoader()(str(arguments.model))
    sets, clips = list(loaded.data["dev"].values()), range(arguments.clips)
    result: dict[str, object] = {"clips": len(sets) * len(clips)}
    result |= {name: version(name) for name in ("ctranslate2", "faster-whisper", "transformers")}

    with tempfile.TemporaryDirectory() as scratch:
        converter = TransformersConverter(
            str(arguments.model), copy_files=["tokenizer.json", "preprocessor_config.json"]
        )
        converted = WhisperModel(converter.convert(f"{scratch}/model"), device="cpu", compute_type="float32")
        for beams in (1, 5):
            evaluator = open_evaluator(export, loaded.settings.evaluator.model_copy(update={"beam_size": beams}))
            evaluator.load(export)
            ours = [[one.text for one in pieces.transcribe(evaluator, [*map(s.prepare, clips)])] for s in sets]
            theirs = [[converted_text(converted, data, index, beams) for index in clips] for data in sets]
            pairs = [pair for texts in zip(ours, theirs, strict=True) for pair in zip(*texts, strict=True)]
            result[f"{beams} beams"] = {
                "identical": sum(a.strip() == b.strip() for a, b in pairs),
                "wer": mean_wer(sets, ours),
                "converted wer": mean_wer(sets, theirs),
            }
    write_result(arguments.result, result)


if __name__ == "__main__":
    main()
