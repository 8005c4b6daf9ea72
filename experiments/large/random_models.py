"""Whispers with random weights, and random parents of any base. Nothing here needs a network."""

import math
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

from evomerge.calibration.statistics import linear_shapes
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.files import write_json

SHAPES = {"large-v3": (1280, 32, 51866), "small": (64, 2, 512)}
"""The width, the layers of each stack, and the vocabulary."""

SHIFT = 0.1
"""How far a parent's matrix lies from the base's, as a share of its root mean square."""

_SPECIAL = ("endoftext", "startoftranscript", "en", "translate", "transcribe", "startofprev", "notimestamps")


def save_whisper(folder: Path, shape: str, device: str) -> None:
    """In float16. It never ends a transcript, so every clip is decoded to the token limit."""
    width, layers, size = SHAPES[shape]
    special = {name: size - len(_SPECIAL) + index for index, name in enumerate(_SPECIAL)}
    end, start = special["endoftext"], special["startoftranscript"]
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": start}
    sizes = {"layers": layers, "ffn_dim": 4 * width, "attention_heads": width // 64}
    sizes = {f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in sizes.items()}
    config = WhisperConfig(vocab_size=size, d_model=width, num_mel_bins=128, begin_suppress_tokens=None, **sizes, **ids)
    config.save_pretrained(folder)
    WhisperFeatureExtractor(feature_size=128).save_pretrained(folder)
    letters = sorted(ByteLevel.alphabet())
    marks = [f"<|{name}|>" for name in _SPECIAL]
    tokens = [*letters, *(f"Ġw{index}" for index in range(end - len(letters))), *marks]
    write_json(folder / "vocab.json", {token: index for index, token in enumerate(tokens)})
    (folder / "merges.txt").write_text("#version: 0.2\n")
    write_json(folder / "tokenizer_config.json", {"additional_special_tokens": marks})
    generation = {
        "is_multilingual": True,
        "lang_to_id": {"<|en|>": special["en"]},
        "task_to_id": {task: special[task] for task in ("translate", "transcribe")},
        "no_timestamps_token_id": special["notimestamps"],
        "prev_sot_token_id": special["startofprev"],
        "suppress_tokens": list(special.values()),
        "max_length": 448,
    }
    write_json(folder / "generation_config.json", ids | generation)

    def drawn(name: str, like: torch.Tensor) -> torch.Tensor:
        tensor = torch.randn(like.shape, device=device) * (like[0].numel() ** -0.5 if like.ndim > 1 else 0.02)
        return (tensor + name.endswith("norm.weight")).half().cpu()

    with torch.device("meta"):
        shapes = WhisperForConditionalGeneration(config).model.state_dict(prefix="model.")
    tensors = {name: drawn(name, like) for name, like in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save_adapter(base: Checkpoint, name: str, rank: int, folder: Path) -> None:
    """On every linear layer but the output's. `name` is the base's."""
    tensors = {}
    for weight, (outputs, inputs) in linear_shapes(base).items():
        size = SHIFT * (float(base.read(weight)[:8].float().std()) or 1)
        layer = f"base_model.model.{weight.removesuffix('.weight')}"
        tensors[f"{layer}.lora_A.weight"] = torch.randn(rank, inputs) / math.sqrt(rank)
        tensors[f"{layer}.lora_B.weight"] = torch.randn(outputs, rank) * size
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = sorted({weight.split(".")[-2] for weight in linear_shapes(base)})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    write_json(folder / "adapter_config.json", {**config, "base_model_name_or_path": name})


def save_fine_tune(base: Checkpoint, folder: Path, device: str = "cpu") -> None:
    linear = linear_shapes(base)

    def moved(name: str) -> torch.Tensor:
        tensor = base.read(name).to(device)
        size = SHIFT * float(tensor.float().std()) if name in linear else 1e-4
        return (tensor + torch.randn(tensor.shape, device=device) * size).to(tensor.dtype).cpu()

    assert base.folder
    shutil.copytree(base.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file({name: moved(name) for name in base.tensors}, folder / "model.safetensors", {"format": "pt"})
