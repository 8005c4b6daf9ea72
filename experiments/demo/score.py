"""Print the word error rate of the base model and each expert on each domain, as a Markdown table."""

import argparse
from pathlib import Path

import jiwer
import torch
import transformers
from domains import BASE_MODEL, DOMAINS
from manifests import read_manifest
from peft import PeftModel
from sentences import words
from transformers import WhisperForConditionalGeneration, WhisperProcessor


def load_model(adapter: Path | None) -> WhisperForConditionalGeneration:
    model = WhisperForConditionalGeneration.from_pretrained(BASE_MODEL, dtype=torch.float32)
    return (PeftModel.from_pretrained(model, adapter).merge_and_unload() if adapter else model).eval()


def word_error_rate(model: WhisperForConditionalGeneration, processor: WhisperProcessor, manifest: Path) -> float:
    features, references = read_manifest(manifest, processor)
    tokens = model.generate(features, language="en", task="transcribe", max_new_tokens=96)
    hypotheses = processor.batch_decode(tokens, skip_special_tokens=True)
    return jiwer.wer([" ".join(words(text)) for text in references], [" ".join(words(text)) for text in hypotheses])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("split", choices=["dev", "test"])
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    processor = WhisperProcessor.from_pretrained(BASE_MODEL)
    adapters = {"base": None} | {f"{name} expert": args.out / "experts" / name for name in DOMAINS}
    print(f"| {args.split} WER, % | {' | '.join(DOMAINS)} | mean |\n|---|{'--:|' * (len(DOMAINS) + 1)}")
    for label, adapter in adapters.items():
        model = load_model(adapter)
        rates = [word_error_rate(model, processor, args.out / name / f"{args.split}.jsonl") for name in DOMAINS]
        cells = [f"{100 * rate:.1f}" for rate in [*rates, sum(rates) / len(rates)]]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
