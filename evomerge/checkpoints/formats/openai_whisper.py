"""Whisper as the `openai-whisper` package stores it, against Whisper as Transformers does."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.formats.pytorch_files import write_pytorch
from evomerge.errors import InputError

_DIMS = {
    "n_mels": "num_mel_bins",
    "n_vocab": "vocab_size",
    "n_audio_ctx": "max_source_positions",
    "n_audio_state": "d_model",
    "n_audio_head": "encoder_attention_heads",
    "n_audio_layer": "encoder_layers",
    "n_text_ctx": "max_target_positions",
    "n_text_state": "d_model",
    "n_text_head": "decoder_attention_heads",
    "n_text_layer": "decoder_layers",
}
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"}
_IN_LAYERS = {
    **{f"attn.{theirs}": f"self_attn.{ours}" for theirs, ours in _PROJECTIONS.items()},
    **{f"cross_attn.{theirs}": f"encoder_attn.{ours}" for theirs, ours in _PROJECTIONS.items()},
    "attn_ln": "self_attn_layer_norm",
    "cross_attn_ln": "encoder_attn_layer_norm",
    "mlp.0": "fc1",
    "mlp.2": "fc2",
    "mlp_ln": "final_layer_norm",
}
_MODULES = {
    "encoder.conv1": "encoder.conv1",
    "encoder.conv2": "encoder.conv2",
    "encoder.ln_post": "encoder.layer_norm",
    "decoder.ln": "decoder.layer_norm",
    "decoder.token_embedding": "decoder.embed_tokens",
    **{
        f"{stack}.blocks.#.{theirs}": f"{stack}.layers.#.{ours}"
        for stack in ("encoder", "decoder")
        for theirs, ours in _IN_LAYERS.items()
    },
}
_TO_TRANSFORMERS = {
    **{f"{theirs}.{end}": f"model.{ours}.{end}" for theirs, ours in _MODULES.items() for end in ("weight", "bias")},
    "encoder.positional_embedding": "model.encoder.embed_positions.weight",
    "decoder.positional_embedding": "model.decoder.embed_positions.weight",
}
_TO_OPENAI = {ours: theirs for theirs, ours in _TO_TRANSFORMERS.items()}
_LAYER = re.compile(r"(?:(?<=\.blocks\.)|(?<=\.layers\.))\d+")
_ENGLISH_TOKENS = 51864


def transformers_names(names: Collection[str]) -> dict[str, str]:
    """Transformers' name for each tensor, if they are those of a whole OpenAI Whisper; otherwise empty."""
    renamed = {name: new for name in names if (new := _rename(name, _TO_TRANSFORMERS))}
    whole = "encoder.positional_embedding" in names and "decoder.token_embedding.weight" in names
    return renamed if whole and len(renamed) == len(names) else {}


def transformers_config(dims: object, path: Path) -> dict[str, Any]:
    if not (isinstance(dims, dict) and all(isinstance(dims.get(key), int) for key in _DIMS)):
        raise InputError(f"{path}: `dims` must give the integers {', '.join(_DIMS)}. Save the model again.")
    if dims["n_audio_state"] != dims["n_text_state"]:
        raise InputError(f"{path}: its encoder and decoder differ in width. Save its state dict without `dims`.")
    config = {ours: dims[theirs] for theirs, ours in _DIMS.items()}
    end = 50257 if config["vocab_size"] > _ENGLISH_TOKENS else 50256
    return {
        "model_type": "whisper",
        "architectures": ["WhisperForConditionalGeneration"],
        **config,
        **_fixed_settings(config["d_model"]),
        "bos_token_id": end,
        "eos_token_id": end,
        "pad_token_id": end if end < config["vocab_size"] else None,
        "decoder_start_token_id": end + 1,
        "begin_suppress_tokens": [220, end],
    }


def write_openai(checkpoint: Checkpoint, path: Path) -> None:
    config, remedy = checkpoint.config, "Use --format pytorch or safetensors."
    if config.get("model_type") != "whisper" or not all(key in config for key in _DIMS.values()):
        raise InputError(f"an OpenAI file needs a reference that is a Whisper folder or an OpenAI file. {remedy}")
    for key, value in _fixed_settings(config["d_model"]).items():
        if config.get(key, value) != value:
            raise InputError(f"OpenAI's Whisper has {key} {value}, but this one has {config[key]}. {remedy}")
    names = {}
    for name in (name for name in checkpoint.tensors if name != "proj_out.weight" or name not in checkpoint.ties):
        if not (theirs := _rename(f"model.{name.removeprefix('model.')}", _TO_OPENAI)):
            untied = ", apart from the token embedding" if name == "proj_out.weight" else ""
            raise InputError(f"OpenAI's Whisper has no place for {name}{untied}. {remedy}")
        names[name] = theirs
    dims = {theirs: config[ours] for theirs, ours in _DIMS.items()}
    write_pytorch(checkpoint, names, path, lambda state: {"dims": dims, "model_state_dict": state})


def _fixed_settings(width: int) -> dict[str, Any]:
    """What Transformers lets vary, and OpenAI's code does not."""
    return {
        "encoder_ffn_dim": 4 * width,
        "decoder_ffn_dim": 4 * width,
        "activation_function": "gelu",
        "scale_embedding": False,
    }


def _rename(name: str, table: dict[str, str]) -> str | None:
    layer = _LAYER.search(name)
    renamed = table.get(_LAYER.sub("#", name))
    return renamed.replace("#", layer[0]) if renamed and layer else renamed
