"""Fine-tune Whisper, with LoRA or in full."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    WhisperForConditionalGeneration,
    WhisperProcessor,
    WhisperTokenizer,
    get_linear_schedule_with_warmup,
)

from evomerge.errors import InputError
from evomerge.speech.audio import read_audio
from evomerge.speech.utterance import Utterance

LORA = {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]}
BATCH = 4
RATE = 16_000
FULL_WINDOW = 30
FRAMES_PER_SECOND = 100
IGNORED = -100


@dataclass(frozen=True)
class Training:
    base_model: str
    steps: int
    learning_rate: float
    seed: int
    lora: bool = True
    short_window: int = 9
    """In seconds. It grows for a batch with a longer clip."""

    device: str = "cpu"


def train(name: str, clips: Sequence[Utterance], settings: Training) -> WhisperForConditionalGeneration | PeftModel:
    torch.manual_seed(settings.seed)
    processor = WhisperProcessor.from_pretrained(settings.base_model)
    base = WhisperForConditionalGeneration.from_pretrained(settings.base_model, dtype=torch.float32)
    model = (get_peft_model(base, LoraConfig(**LORA)) if settings.lora else base).to(settings.device).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=settings.learning_rate)
    schedule = get_linear_schedule_with_warmup(optimizer, settings.steps // 10, settings.steps)
    autocast = torch.autocast("cpu", dtype=torch.bfloat16, enabled=settings.device == "cpu" and _cpu_has_bfloat16())
    order = torch.cat([torch.randperm(len(clips)) for _ in range(1 + settings.steps * BATCH // len(clips))])
    for step, indices in enumerate(order.split(BATCH)[: settings.steps], start=1):
        batch = [clips[index] for index in indices]
        # Short windows skip the padding, which is most of the cost; every fourth batch keeps the 30 s used in scoring.
        features = _features(batch, processor, settings.short_window if step % 4 else FULL_WINDOW)
        inputs = {"input_features": features, **_teacher_forcing(batch, processor.tokenizer)}
        with _audio_window(base.model.encoder, features.shape[-1]), autocast:
            loss = model(use_cache=False, **{name: one.to(settings.device) for name, one in inputs.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 4 == 0 or step == settings.steps:
            print(f"{name} step {step}: loss {loss.item():.3f}", flush=True)
    return model


def train_into(folder: Path, clips: Sequence[Utterance], settings: Training) -> None:
    """Leaves a PEFT adapter, or a complete model folder."""
    train(folder.name, clips, settings).save_pretrained(folder)
    if not settings.lora:
        WhisperProcessor.from_pretrained(settings.base_model).save_pretrained(folder)


def _cpu_has_bfloat16() -> bool:
    """Without the instructions, bfloat16 is emulated, and slower than float32."""
    info = Path("/proc/cpuinfo")
    return info.exists() and not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(info.read_text().split())


def _features(batch: Sequence[Utterance], processor: WhisperProcessor, window: int) -> torch.Tensor:
    audio = [read_audio(clip, RATE) for clip in batch]
    seconds = max(window, *(math.ceil(samples.size / RATE) for samples in audio))
    features = processor.feature_extractor(audio, sampling_rate=RATE, return_tensors="pt").input_features
    return features[..., : seconds * FRAMES_PER_SECOND]


def _teacher_forcing(batch: Sequence[Utterance], tokenizer: WhisperTokenizer) -> dict[str, torch.Tensor]:
    end, inputs, labels = tokenizer.eos_token_id, [], []
    for clip in batch:
        if not clip.language:
            raise InputError(f"{clip.place}: training needs the language. Add `lang` to the line.")
        tokenizer.set_prefix_tokens(language=clip.language, task="transcribe", predict_timestamps=False)
        # Whisper's transcripts start with a space.
        prompt, text = tokenizer.prefix_tokens, tokenizer.encode(f" {clip.text}", add_special_tokens=False)
        inputs.append(torch.tensor([*prompt, *text]))
        labels.append(torch.tensor([*[IGNORED] * (len(prompt) - 1), *text, end]))
    return {
        "decoder_input_ids": pad_sequence(inputs, batch_first=True, padding_value=end),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
    }


@contextmanager
def _audio_window(encoder: torch.nn.Module, frames: int) -> Iterator[None]:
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
