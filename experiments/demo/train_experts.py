"""Train one LoRA expert a domain on WORK/<domain>/train.jsonl, into OUT/experts/<domain>."""

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from domains import BASE_MODEL, DOMAINS
from make_clips import MAX_SECONDS
from manifests import read_manifest
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from torch.nn.utils.rnn import pad_sequence
from transformers import WhisperForConditionalGeneration, WhisperProcessor, get_linear_schedule_with_warmup

LORA = {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]}
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
STEPS = 40
BATCH = 4
LEARNING_RATE = 1.5e-3
FRAMES_PER_SECOND = 100
IGNORED = -100


@contextmanager
def audio_window(encoder: torch.nn.Module, frames: int) -> Iterator[None]:
    """Let the encoder, which insists on 30 s of features, take only the first `frames`."""
    full = encoder.embed_positions
    # The encoder's second convolution has stride 2.
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(full.weight[: frames // 2])
    encoder.config.max_source_positions = frames // 2
    try:
        yield
    finally:
        encoder.embed_positions = full
        encoder.config.max_source_positions = full.num_embeddings


def teacher_forcing(texts: list[str], processor: WhisperProcessor) -> dict[str, torch.Tensor]:
    tokenizer = processor.tokenizer
    prompt, end = tokenizer.convert_tokens_to_ids(PROMPT), tokenizer.eos_token_id
    # Whisper's transcripts start with a space.
    rows = [torch.tensor([*prompt, *tokenizer.encode(f" {text}", add_special_tokens=False), end]) for text in texts]
    inputs = pad_sequence([row[:-1] for row in rows], batch_first=True, padding_value=end)
    labels = pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=IGNORED)
    labels[:, : len(prompt) - 1] = IGNORED
    return {"decoder_input_ids": inputs, "labels": labels}


def train(manifest: Path, seed: int) -> PeftModel:
    torch.manual_seed(seed)
    processor = WhisperProcessor.from_pretrained(BASE_MODEL)
    features, texts = read_manifest(manifest, processor)
    base = WhisperForConditionalGeneration.from_pretrained(BASE_MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(**LORA)).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=LEARNING_RATE)
    schedule = get_linear_schedule_with_warmup(optimizer, num_warmup_steps=4, num_training_steps=STEPS)
    order = torch.cat([torch.randperm(len(texts)) for _ in range(1 + STEPS * BATCH // len(texts))])
    for step, batch in enumerate(order.split(BATCH)[:STEPS], start=1):
        # Short windows skip the padding, which is most of the cost; every fourth batch keeps the 30 s used in scoring.
        frames = MAX_SECONDS * FRAMES_PER_SECOND if step % 4 else features.shape[-1]
        targets = teacher_forcing([texts[index] for index in batch], processor)
        with audio_window(base.model.encoder, frames), torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(input_features=features[batch, :, :frames], use_cache=False, **targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 4 == 0:
            print(f"{manifest.parent.name} step {step}: loss {loss.item():.3f}", flush=True)
    return model


def save(model: PeftModel, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # In float32 the three experts alone would take 6.5 MB of the 8 MB allowed for the demo.
    tensors = {name: tensor.half().contiguous() for name, tensor in get_peft_model_state_dict(model).items()}
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    config = model.peft_config["default"].to_dict() | LORA | {"inference_mode": True}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--domains", nargs="+", choices=DOMAINS, default=list(DOMAINS))
    args = parser.parse_args()
    for name in args.domains:
        save(train(args.work / name / "train.jsonl", DOMAINS[name].seed), args.out / "experts" / name)


if __name__ == "__main__":
    main()
