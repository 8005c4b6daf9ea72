"""Fine-tune wav2vec2-base-960h on French and on Italian telephone prompts, and write a study of the two."""

import argparse
import json
import re
import unicodedata
from pathlib import Path

import soundfile
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor, get_linear_schedule_with_warmup

from evomerge.tensors.device import fast_half_precision

BASE = "facebook/wav2vec2-base-960h"
DIGITS = {
    "fr": "zero un deux trois quatre cinq six sept huit neuf",
    "it": "zero uno due tre quattro cinque sei sette otto nove",
}
BATCH, FROZEN_LAYERS = 4, 6
STUDY = f"""\
base_model: {BASE}
models: {{fr: experts/fr, it: experts/it}}
domains:
  fr: {{dev: {{path: fr/dev.jsonl, limit: 32}}, test: fr/test.jsonl}}
  it: {{dev: {{path: it/dev.jsonl, limit: 32}}, test: it/test.jsonl}}
baselines: [fr, it, soup]
search: {{trials: 20}}
"""


def fold(text: str, language: str) -> str:
    """Into the base's alphabet: capitals without accents, and the apostrophe."""
    text = re.sub(r"\d", lambda digit: f" {DIGITS[language].split()[int(digit[0])]} ", text)
    text = text.upper().replace("Œ", "OE").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    bare = "".join(sign for sign in unicodedata.normalize("NFD", text) if not unicodedata.combining(sign))
    return " ".join(re.findall(r"[A-Z']+", bare))


def copy_set(source: Path, target: Path, language: str) -> list[dict[str, str]]:
    """Without the lines that have numbers of several digits, which `fold` would misread."""
    lines = [json.loads(line) for line in source.read_text(encoding="utf-8").splitlines()]
    rows = [
        {
            "audio_filepath": str((source.parent / line["audio_filepath"]).resolve()),
            "text": fold(line["text"], language),
        }
        for line in lines
        if not re.search(r"\d\d", line["text"])
    ]
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def train(rows: list[dict[str, str]], out: Path, epochs: int, learning_rate: float, seed: int) -> None:
    """The upper layers and the head, without dropout. What the frozen part hands them is computed once."""
    torch.manual_seed(seed)
    processor, model = Wav2Vec2Processor.from_pretrained(BASE), Wav2Vec2ForCTC.from_pretrained(BASE)
    encoder, clips = model.wav2vec2.encoder, []
    layers = encoder.layers
    encoder.layers = layers[:FROZEN_LAYERS]
    with torch.no_grad():
        for row in rows:
            audio, rate = soundfile.read(row["audio_filepath"], dtype="float32")
            waveform = processor.feature_extractor(audio, sampling_rate=rate, return_tensors="pt").input_values
            letters = torch.tensor(processor.tokenizer(row["text"]).input_ids)
            clips.append((model.wav2vec2(waveform).last_hidden_state[0], letters))
    encoder.layers = layers

    batches = []
    for _ in range(epochs):
        # Clips of about one length go together, since padding costs as much as speech.
        order = (torch.tensor([len(frames) for frames, _ in clips]) * (1 + 0.2 * torch.rand(len(clips)))).argsort()
        groups = order.split(BATCH)
        batches += [groups[index] for index in torch.randperm(len(groups))]
    weights = [*layers[FROZEN_LAYERS:].parameters(), *model.lm_head.parameters()]
    optimizer = torch.optim.AdamW(weights, lr=learning_rate, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    for step, batch in enumerate(batches, start=1):
        loss = ctc_loss(model, *zip(*(clips[index] for index in batch), strict=True))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"{out.name} step {step} of {len(batches)}: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(out)
    processor.save_pretrained(out)


def ctc_loss(model: Wav2Vec2ForCTC, features: tuple[Tensor, ...], letters: tuple[Tensor, ...]) -> Tensor:
    lengths = torch.tensor([len(frames) for frames in features])
    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=bool(fast_half_precision("cpu"))):
        states = pad_sequence(list(features), batch_first=True)
        heard = (torch.arange(states.shape[1]) < lengths[:, None])[:, None, None]
        for layer in model.wav2vec2.encoder.layers[FROZEN_LAYERS:]:
            states = layer(states, attention_mask=heard)
        logits = model.lm_head(states)
    scores = logits.float().log_softmax(dim=-1).transpose(0, 1)
    sizes = torch.tensor([len(own) for own in letters])
    return torch.nn.functional.ctc_loss(scores, torch.cat(letters), lengths, sizes, zero_infinity=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="as experiments.corpus.build makes it")
    parser.add_argument("out", type=Path)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("--languages", nargs="+", choices=DIGITS, default=list(DIGITS))
    args = parser.parse_args()
    for language in args.languages:
        source, target = args.corpus / f"{language}-prompts", args.out / language
        sets = {
            name: copy_set(source / name, target / name, language)
            for name in ("dev.jsonl", "test.jsonl", "train.jsonl")
        }
        train(sets["train.jsonl"], args.out / "experts" / language, args.epochs, args.learning_rate, seed=0)
    (args.out / "study.yaml").write_text(STUDY)


if __name__ == "__main__":
    main()
