"""Score a model on the test clips of a run, and pair it with that run's winner.

With --peft the model is an adapter, which stock PEFT loads and Transformers' `generate` decodes.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import peft
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from evomerge import Summary, Transcript
from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.counts import Edits, pool
from evomerge.evaluation.evaluator import in_batches
from evomerge.evaluation.paired import difference, weighted
from evomerge.evaluation.pieces import transcribe
from evomerge.evaluation.speech_set import SpeechSet
from evomerge.files import write_json
from evomerge.study.loaded import LoadedStudy
from evomerge.study.space import BASE

Decoder = Callable[[SpeechSet, Sequence[int]], list[Transcript]]


def by_evomerge(study: LoadedStudy, model: str) -> Decoder:
    study.evaluator.load(ModelLoader(study.references[BASE])(model))
    return lambda data, batch: transcribe(study.evaluator, list(map(data.prepare, batch)))


def by_peft(study: LoadedStudy, adapter: str) -> Decoder:
    base = WhisperForConditionalGeneration.from_pretrained(study.references[BASE], dtype=torch.float32)
    model, processor = peft.PeftModel.from_pretrained(base, adapter), WhisperProcessor.from_pretrained(adapter)

    def decode(data: SpeechSet, batch: Sequence[int]) -> list[Transcript]:
        audio = [data.clips.read(index, 16000) for index in batch]
        features = processor.feature_extractor(audio, sampling_rate=16000, return_tensors="pt").input_features
        asked = {"language": data.utterances[batch[0]].language, "task": "transcribe"}
        tokens = model.generate(
            input_features=features, max_new_tokens=study.settings.evaluator.max_new_tokens, **asked
        )
        return list(map(Transcript, processor.batch_decode(tokens, skip_special_tokens=True)))

    return decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("model")
    parser.add_argument("result", type=Path)
    parser.add_argument("--peft", action="store_true")
    args = parser.parse_args()
    study, winner = LoadedStudy(args.study, {}), Summary.load(args.run).best.dev
    rows = [
        json.loads(line) for line in (args.run / winner.utterances.replace(".dev.", ".test.")).read_text().splitlines()
    ]
    decode = (by_peft if args.peft else by_evomerge)(study, args.model)

    rates, own_rates, gaps = {}, {}, {}
    for domain, data in study.data["test"].items():
        transcripts = [one for batch in in_batches(range(len(data)), 8) for one in decode(data, batch)]
        scored = [data.score(index, transcript) for index, transcript in enumerate(transcripts)]
        theirs = [Edits(**row["words"]) for row in rows if row["domain"] == domain]
        rates[domain] = pool(scored, "wer").rate
        own_rates[domain] = sum(one.errors for one in theirs) / sum(one.length for one in theirs)
        gaps[domain] = difference([one.words for one in scored], theirs)
    gaps["mean"] = weighted(gaps, dict.fromkeys(study.objective.members(None), 1.0))
    result = {
        "model": rates | {"mean": study.objective.mean(rates)},
        "winner": own_rates | {"mean": study.objective.mean(own_rates)},
        "difference": {name: vars(gap) for name, gap in gaps.items()},
    }
    write_json(args.result, result)
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
