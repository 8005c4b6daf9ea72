"""Fine-tune Parakeet CTC on one domain: its upper layers and its head, without dropout and with BatchNorm frozen.

python -m experiments.families.parakeet TRAIN_MANIFEST OUT
"""

import argparse
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoProcessor, ParakeetForCTC, get_linear_schedule_with_warmup

from evomerge.speech.audio import read_audio
from evomerge.speech.formats import read_data
from evomerge.tensors.device import fast_half_precision
from evomerge_evaluators.pytorch.interception import output_of

BASE = "nvidia/parakeet-ctc-0.6b"
RATE, BATCH = 16_000, 8

Example = tuple[Tensor, Tensor]
"""What the frozen layers make of a clip, and its tokens."""


@torch.no_grad()
def examples_of(manifest: Path, count: int, layers: int) -> list[Example]:
    processor = AutoProcessor.from_pretrained(BASE)
    model = ParakeetForCTC.from_pretrained(BASE, dtype=fast_half_precision("cpu") or torch.float32)
    examples = []
    for utterance in read_data(manifest)[:count]:
        inputs = processor(read_audio(utterance, RATE), sampling_rate=RATE).to(model.dtype)
        [states] = output_of(model.encoder.layers[-layers - 1], lambda inputs=inputs: model(**inputs))
        frames = model._get_subsampling_output_length(inputs["attention_mask"].sum(-1))
        text = " ".join(re.findall(r"[a-z']+", utterance.text.lower()))
        tokens = processor.tokenizer.encode(text, add_special_tokens=False)
        examples.append((states[: int(frames)].float(), torch.tensor(tokens, dtype=torch.long)))
    return examples


def loss_of(model: Any, layers: int, batch: list[Example]) -> Tensor:
    features, tokens = zip(*batch, strict=True)
    lengths = torch.tensor([len(frames) for frames in features])
    states = pad_sequence(list(features), batch_first=True)
    heard = torch.arange(states.shape[1]) < lengths[:, None]
    mask = (heard[:, None] & heard[:, :, None])[:, None]
    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=bool(fast_half_precision("cpu"))):
        positions = model.encoder.encode_positions(states)
        for layer in model.encoder.layers[-layers:]:
            states = layer(states, attention_mask=mask, position_embeddings=positions)
        logits = model.ctc_head(states)
    scores = logits.float().log_softmax(dim=-1).transpose(0, 1)
    sizes = torch.tensor([len(own) for own in tokens])
    blank = model.config.pad_token_id
    return torch.nn.functional.ctc_loss(scores, torch.cat(tokens), lengths, sizes, blank, zero_infinity=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--clips", type=int, default=384)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    args = parser.parse_args()
    torch.manual_seed(0)
    examples = examples_of(args.manifest, args.clips, args.layers)
    model = ParakeetForCTC.from_pretrained(BASE, dtype=torch.float32).eval()
    weights = [*model.encoder.layers[-args.layers :].parameters(), *model.ctc_head.parameters()]
    batches = []
    for _ in range(args.epochs):
        # Clips of about one length go together, since padding costs as much as speech.
        lengths = torch.tensor([len(frames) for frames, _ in examples]) * (1 + 0.2 * torch.rand(len(examples)))
        groups = lengths.argsort().split(BATCH)
        batches += [groups[index] for index in torch.randperm(len(groups))]
    optimizer = torch.optim.AdamW(weights, lr=args.learning_rate, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    for step, batch in enumerate(batches, start=1):
        loss = loss_of(model, args.layers, [examples[index] for index in batch])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 8 == 0:
            print(f"{args.out.name} step {step} of {len(batches)}: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(args.out)
    AutoProcessor.from_pretrained(BASE).save_pretrained(args.out)


if __name__ == "__main__":
    main()
