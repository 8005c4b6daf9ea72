"""Dense fine-tunes to merge: a Whisper, and copies of it with noise on every weight."""

from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

_LARGE = {"d_model": 1280, "encoder_ffn_dim": 5120, "decoder_ffn_dim": 5120, "vocab_size": 51866, "num_mel_bins": 128}
_CHANGE = 0.05
"""The noise, as a share of each tensor's RMS. A third of it is common to the copies, as in real fine-tunes."""


def of_hub_model(size: str, count: int, folder: Path) -> Sequence[Path]:
    """The base, then its fine-tunes, in float32."""
    if not (files := _files(folder / size, count))[-1].exists():
        _save(load_file(hf_hub_download(f"openai/whisper-{size}", "model.safetensors")), files)
    return files


def of_large_widths(layers: int, count: int, folder: Path) -> Sequence[Path]:
    """A random model with whisper-large-v3's widths and vocabulary, then its fine-tunes, in float16."""
    if not (files := _files(folder / f"large-{layers}", count))[-1].exists():
        from transformers import WhisperConfig, WhisperModel

        heads = {"encoder_attention_heads": 20, "decoder_attention_heads": 20}
        torch.manual_seed(0)
        model = WhisperModel(WhisperConfig(**_LARGE, **heads, encoder_layers=layers, decoder_layers=layers))
        _save({f"model.{name}": tensor for name, tensor in model.half().state_dict().items()}, files)
    return files


def _files(folder: Path, count: int) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    return [folder / f"{name}.safetensors" for name in ("base", *range(count))]


def _save(base: dict[str, torch.Tensor], files: Sequence[Path]) -> None:
    def noise(seed: int) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return {name: torch.randn(tensor.shape, generator=generator) for name, tensor in sorted(base.items())}

    save_file(base, files[0])
    common, scales = (
        noise(0),
        {name: _CHANGE * (float(t.float().square().mean()) ** 0.5 or 0.02) for name, t in base.items()},
    )
    for seed, file in enumerate(files[1:], 1):
        changes = {name: (own + common[name] / 2) * scales[name] for name, own in noise(seed).items()}
        save_file({name: (base[name] + change).to(base[name].dtype) for name, change in changes.items()}, file)
