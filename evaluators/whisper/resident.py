"""The Whisper model that stays in memory while candidates' weights are swapped in."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.errors import InputError
from evomerge.files import hash_values
from evomerge.tensors.products import linear


def _apply(layer: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    return linear(x, layer.weight, layer.bias)


class Resident:
    """One model for each precision. Each takes on the candidate when it is next used, and only what differs."""

    def __init__(self, config: Any, generation: Any, folder: Path, device: str) -> None:
        self._config, self._generation, self._folder, self._device = config, generation, folder, device
        self._models: dict[torch.dtype, Any] = {}
        self._held: dict[torch.dtype, dict[str, str]] = {}
        self._current: set[torch.dtype] = set()
        self._untied = False
        if device == "cuda":  # Full fidelity means float32, which cuDNN's convolutions do not use unasked.
            torch.backends.cudnn.allow_tf32 = False

    @torch.inference_mode()
    def load(self, candidate: Checkpoint) -> None:
        self._current.clear()
        self._untied |= "proj_out.weight" not in candidate.ties
        for name, parameter in self._made(torch.float32).named_parameters():
            known = name in candidate.tensors or name in candidate.ties
            if not known or candidate.info(name).shape != parameter.shape:
                raise InputError(
                    f"the weights do not fit {self._folder / 'config.json'} at {name}. Save the model again."
                )
            if self._held[torch.float32].get(name) != (identity := candidate.identity(name)):
                parameter.copy_(candidate.read(name))
                self._held[torch.float32][name] = identity
        self._current.add(torch.float32)
        self.encoder_identity = hash_values({n: i for n, i in self._held[torch.float32].items() if ".encoder." in n})

    @torch.inference_mode()
    def model(self, dtype: torch.dtype = torch.float32) -> Any:
        if dtype not in self._current:
            full, wanted = self._models[torch.float32], self._held[torch.float32]
            for name, parameter in self._made(dtype).named_parameters():
                if self._held[dtype].get(name) != wanted[name]:
                    parameter.copy_(full.get_parameter(name))
                    self._held[dtype][name] = wanted[name]
            self._current.add(dtype)
        return self._models[dtype]

    def _made(self, dtype: torch.dtype) -> Any:
        if dtype not in self._models:
            with torch.device("meta"):
                model = transformers.WhisperForConditionalGeneration(self._config).to(dtype)
            model = model.to_empty(device=self._device).eval().requires_grad_(False)
            model.proj_out.weight = model.get_input_embeddings().weight
            model.generation_config = self._generation
            for module in model.modules():
                if isinstance(module, torch.nn.Linear):
                    module.forward = partial(_apply, module)  # type: ignore[method-assign]
            self._models[dtype], self._held[dtype] = model, {}
        model = self._models[dtype]
        if self._untied and model.proj_out.weight is model.get_input_embeddings().weight:
            model.proj_out.weight = torch.nn.Parameter(torch.empty_like(model.proj_out.weight), requires_grad=False)
        return model
