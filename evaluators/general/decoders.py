"""Models that write token by token: encoder-decoders, and speech LLMs."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from evomerge.tensors.keeping import set_apart

from ..pytorch.expected_errors import ErrorCounter
from ..pytorch.interception import arguments_of
from .architecture import Architecture, Encoding, Options, Written, end_tokens, padded, until_end
from .processing import Inputs

_LONGEST = 448
"""Tokens, as in Whisper, where neither the study nor the generation config sets a limit."""


class EncoderDecoder(Architecture):
    """A decoder that attends to an encoder."""

    has_decoder = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._prompts: dict[str, list[int]] = {}

    def generate(
        self, batch: Sequence[Inputs], encodings: Sequence[Encoding] | None, options: Options
    ) -> list[Written]:
        if len({len(_asked(inputs)) for inputs in batch}) > 1:  # Padding would shift the decoder's positions.
            return [self.generate([own], encodings and [encodings[row]], options)[0] for row, own in enumerate(batch)]
        prompted: list[int] = []

        def note(_: object, __: object, named: Inputs) -> None:
            prompted.append(named["decoder_input_ids"].shape[1])

        with self.model.register_forward_pre_hook(note, with_kwargs=True), self.encoded_as(encodings):
            rows = self.model.generate(**padded(batch), **self._limit(batch[0]) | dict(options))
        start, ends = prompted[0], end_tokens(self.model, options)
        return [Written(until_end(row[start:], ends), prompt=row[:start]) for row in rows.tolist()]

    def follow(self, inputs: Inputs, written: Written) -> Tensor:
        return self._logits(inputs, list(written.prompt), written.tokens)

    def expected_errors(
        self,
        inputs: Inputs,
        encodings: Sequence[Encoding] | None,
        tokens: list[int],
        counter: ErrorCounter,
        options: Options,
    ) -> float:
        prompt = self._prompt(inputs, encodings, options)
        tokens = tokens[: self._room - len(prompt)]
        with self.encoded_as(encodings):
            logits = self._logits(inputs, prompt, tokens)
        return _errors(counter, logits, tokens, end_tokens(self.model, options))

    def _logits(self, inputs: Inputs, prompt: list[int], tokens: list[int]) -> Tensor:
        fed = torch.tensor([prompt + tokens], device=self.model.device)
        audio = {key: value for key, value in inputs.items() if not key.startswith("decoder_")}
        return self.model(**audio, decoder_input_ids=fed, use_cache=False).logits[0, len(prompt) - 1 :]

    def _prompt(self, inputs: Inputs, encodings: Sequence[Encoding] | None, options: Options) -> list[int]:
        """What `generate` feeds the decoder first."""
        if (key := str(_asked(inputs))) not in self._prompts:
            given = arguments_of(self.model, lambda: self.generate([inputs], encodings, options))
            self._prompts[key] = given["decoder_input_ids"][0].tolist()
        return self._prompts[key]

    @property
    def _room(self) -> int:
        config = self.model.get_decoder().config
        keys = "max_target_positions", "max_text_positions", "max_position_embeddings"
        return next(filter(None, (getattr(config, key, None) for key in keys)), 2**31)

    def _limit(self, inputs: Inputs) -> dict[str, int]:
        generation = self.model.generation_config
        is_set = generation.max_new_tokens or generation.max_length
        return {} if is_set else {"max_new_tokens": min(_LONGEST, self._room - len(_asked(inputs)) - 2)}


class SpeechLlm(Architecture):
    """A language model whose prompt has the audio in it. A clip's encoding is that prompt, embedded."""

    has_decoder = True

    def before_encoding(self) -> Sequence[nn.Module]:
        after = {*self.model.get_decoder().modules(), self.model.get_output_embeddings()}
        holding = [part for part in self.model.modules() if after.isdisjoint(part.modules())]
        return [*holding, self.model.get_input_embeddings()]

    def _encode(self, inputs: Inputs, options: Options) -> Encoding:
        embedded = arguments_of(self.model.get_decoder(), lambda: self.model(**inputs))["inputs_embeds"]
        return Encoding({"inputs_embeds": set_apart(embedded)})

    def generate(
        self, batch: Sequence[Inputs], encodings: Sequence[Encoding] | None, options: Options
    ) -> list[Written]:
        length = max(inputs["input_ids"].shape[1] for inputs in batch)
        joined = padded([_aligned(inputs, length) for inputs in batch])
        if encodings:
            embedded = (one.tensors["inputs_embeds"] for one in encodings)
            joined = {key: joined[key] for key in ("input_ids", "attention_mask")}
            joined["inputs_embeds"] = torch.cat([pad(one, (0, 0, length - one.shape[1], 0)) for one in embedded])
        limit = {"max_new_tokens": self.model.generation_config.max_new_tokens or _LONGEST}
        rows = self.model.generate(**joined, **limit | dict(options))
        return [Written(until_end(row[length:], end_tokens(self.model, options))) for row in rows.tolist()]

    def follow(self, inputs: Inputs, written: Written) -> Tensor:
        audio = getattr(self.model.config, "audio_token_id", None)  # A broken merge may write it.
        return self._logits(_extended(inputs, [token for token in written.tokens if token != audio]), 1)

    def expected_errors(
        self,
        inputs: Inputs,
        encodings: Sequence[Encoding] | None,
        tokens: list[int],
        counter: ErrorCounter,
        options: Options,
    ) -> float:
        fed = _extended(inputs, tokens)
        if encodings:
            prompt = encodings[0].tensors["inputs_embeds"]
            words = self.model.get_input_embeddings()(fed["input_ids"][:, prompt.shape[1] :])
            fed = {"inputs_embeds": torch.cat([prompt, words], dim=1)}
        return _errors(counter, self._logits(fed, len(tokens) + 1), tokens, end_tokens(self.model, options))

    def _logits(self, fed: Inputs, count: int) -> Tensor:
        """Of the last positions."""
        can_skip = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        return self.model(**fed, **{"logits_to_keep": count} if can_skip else {}, use_cache=False).logits[0, -count:]


def _asked(inputs: Inputs) -> list[int]:
    return inputs["decoder_input_ids"][0].tolist() if "decoder_input_ids" in inputs else []


def _errors(counter: ErrorCounter, logits: Tensor, tokens: list[int], ends: Sequence[int]) -> float:
    """Of several end tokens, the likeliest is the right one."""
    if not ends:
        return counter.counts(logits[:-1], [tokens])[0] if tokens else 0.0
    return counter.counts(logits, [[*tokens, ends[int(logits[-1, list(ends)].argmax())]]])[0]


def _aligned(inputs: Inputs, length: int) -> Inputs:
    """Its prompt ends at `length`. It is padded with its own first token, which no repetition penalty notices."""
    tokens = inputs["input_ids"]
    missing = length - tokens.shape[1]
    mask = inputs.get("attention_mask", torch.ones_like(tokens))
    return inputs | {
        "input_ids": pad(tokens, (missing, 0), value=int(tokens[0, 0])),
        "attention_mask": pad(mask, (missing, 0)),
    }


def _extended(inputs: Inputs, tokens: list[int]) -> Inputs:
    prompt = inputs["input_ids"]
    others = {key: pad(one, (0, len(tokens))) for key, one in inputs.items() if key.endswith("token_type_ids")}
    fed = torch.cat([prompt, prompt.new_tensor([tokens])], dim=1)
    return inputs | others | {"input_ids": fed, "attention_mask": torch.ones_like(fed)}
