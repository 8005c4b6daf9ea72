"""Gathering the Gram matrices of what Whisper's linear layers receive."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from evomerge.tensors.products import cross_product

_MARGIN, _PADDING_STRIDE = 10, 16
"""Of the encoder's frames, those that count are the speech, ten more, and every sixteenth of the padding."""

_CROSS_ATTENTION_INPUTS = ("encoder_attn.k_proj", "encoder_attn.v_proj")


class GramRecorder:
    def __init__(self, model: Any) -> None:
        self.grams: dict[tuple[str, ...], Tensor] = {}
        self._window = model.config.max_source_positions
        by_input = defaultdict(list)
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear) and module is not model.proj_out:
                by_input[_input_of(name)].append(name)
        self._layers = {
            tuple(f"{name}.weight" for name in names): (model.get_submodule(names[0]), ".encoder." in source)
            for source, names in by_input.items()
        }

    @contextmanager
    def listening(self, speech_frames: int) -> Iterator[None]:
        """To passes of one clip through the model."""
        frames = torch.arange(self._window)
        counted = frames[(frames < speech_frames + _MARGIN) | (frames % _PADDING_STRIDE == 0)]
        with ExitStack() as hooks:
            for names, (module, hears_audio) in self._layers.items():
                record = partial(self._record, names, counted if hears_audio else slice(None))
                hooks.enter_context(module.register_forward_pre_hook(record))
            yield

    def _record(self, names: tuple[str, ...], rows: Tensor | slice, _: object, inputs: tuple[Tensor]) -> None:
        x = inputs[0].flatten(end_dim=-2)[rows]
        if names not in self.grams:
            self.grams[names] = x.new_zeros(x.shape[1], x.shape[1])
        self.grams[names].add_(cross_product(x, x))


def _input_of(layer: str) -> str:
    """One name for all the linear layers that receive the same input."""
    if layer.endswith(_CROSS_ATTENTION_INPUTS):
        return "model.encoder.output"
    return re.sub(r"self_attn\.[qkv]_proj$", "self_attn", layer)
