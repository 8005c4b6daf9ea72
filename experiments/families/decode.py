"""The decoder that a user would write for Parakeet CTC, as a study's `command`. It batches clips of like length."""

import json
import sys
from pathlib import Path

import soundfile
import torch
from transformers import AutoModelForCTC, AutoProcessor

BATCH = 8


@torch.inference_mode()
def main(folder: str, utterances: str, output: str) -> None:
    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForCTC.from_pretrained(folder, dtype=torch.float32)
    rows = sorted(map(json.loads, Path(utterances).read_text().splitlines()), key=lambda row: row["duration"])
    with open(output, "w", encoding="utf-8") as file:
        for start in range(0, len(rows), BATCH):
            batch = rows[start : start + BATCH]
            audio = [soundfile.read(row["audio_filepath"], dtype="float32")[0] for row in batch]
            tokens = model.generate(**processor(audio, sampling_rate=16000))
            for row, text in zip(batch, processor.batch_decode(tokens, skip_special_tokens=True), strict=True):
                print(json.dumps({"id": row["id"], "text": text}), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
