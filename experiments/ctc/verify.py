"""Decode a search's exported winner with Transformers and jiwer alone, and store its figures beside the search's."""

import argparse
import json
import re
from pathlib import Path

import jiwer
import soundfile
import torch
from transformers import AutoModelForCTC, AutoProcessor


@torch.inference_mode()
def stock_wer(folder: Path, manifest: Path) -> float:
    processor, model = AutoProcessor.from_pretrained(folder), AutoModelForCTC.from_pretrained(folder)
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    heard = []
    for row in rows:
        audio, rate = soundfile.read(row["audio_filepath"], dtype="float32")
        inputs = processor(audio=audio, sampling_rate=rate, return_tensors="pt")
        tokens = model.generate(**inputs) if hasattr(model, "generate") else model(**inputs).logits.argmax(dim=-1)
        heard += processor.batch_decode(tokens)
    return jiwer.wer([words(row["text"]) for row in rows], list(map(words, heard)))


def words(text: str) -> str:
    """As the `plain` normaliser has them, in these alphabets."""
    return " ".join(re.findall(r"[a-z0-9]+", text.lower()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path, help="a folder that has DOMAIN/test.jsonl, with absolute paths")
    parser.add_argument("run", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    summary = json.loads((args.run / "summary.json").read_text())
    del summary["examples"]  # They quote transcripts, and name files.
    reported = summary["best"]["test"]["domains"]
    stock = {domain: stock_wer(args.run / "best", args.study / domain / "test.jsonl") for domain in reported}
    args.out.write_text(json.dumps({"stock_transformers_test": stock, "summary": summary}) + "\n")
    for domain, rate in stock.items():
        print(f"{domain}: {rate:.4%} by Transformers, {reported[domain]:.4%} by the search")
    if any(abs(stock[domain] - reported[domain]) > 1e-9 for domain in stock):
        raise SystemExit("The figures differ.")


if __name__ == "__main__":
    main()
