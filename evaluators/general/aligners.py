"""Models that write frame by frame: CTC, and transducers (RNN-T and TDT)."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..pytorch.expected_errors import ErrorCounter
from .architecture import Architecture, Encoding, Options, Written, end_tokens, padded, until_end
from .processing import Inputs


class Ctc(Architecture):
    """An encoder under a CTC head, decoded greedily."""

    def generate(
        self, batch: Sequence[Inputs], encodings: Sequence[Encoding] | None, options: Options
    ) -> list[Written]:
        if encodings and len(batch) > 1:  # The head is all that is left, and gains nothing from a batch.
            return [self.generate([own], [one], options)[0] for own, one in zip(batch, encodings, strict=True)]
        with self.encoded_as(encodings):
            if hasattr(self.model, "generate"):
                rows = self.model.generate(**padded(batch))
            else:
                rows = self.model(**padded(batch)).logits.argmax(dim=-1)
        return [Written(self._without_last_blanks(row)) for row in rows.tolist()]

    def follow(self, inputs: Inputs, written: Written) -> object:
        return self.model(**inputs)

    def expected_errors(
        self,
        inputs: Inputs,
        encodings: Sequence[Encoding] | None,
        tokens: list[int],
        counter: ErrorCounter,
        options: Options,
    ) -> float:
        with self.encoded_as(encodings):
            [logits] = self.model(**inputs).logits
        return counter.ctc(logits, tokens, self.model.config.pad_token_id)

    def compared(self, logits: Tensor, alone: Tensor) -> tuple[Tensor, Tensor]:
        """The last frame may be masked."""
        return logits[: len(alone) - 1], alone[:-1]

    def _without_last_blanks(self, row: list[int]) -> list[int]:
        while row and row[-1] == self.model.config.pad_token_id:
            row.pop()
        return row


class Transducer(Architecture):
    """An encoder, a predictor and a joint network, decoded greedily."""

    def generate(
        self, batch: Sequence[Inputs], encodings: Sequence[Encoding] | None, options: Options
    ) -> list[Written]:
        masks: list[Tensor] = []
        noting = self.encoder.register_forward_hook(lambda _, __, output: masks.append(output.attention_mask))
        limits = [self._most_steps(inputs) for inputs in batch]
        with noting, self.encoded_as(encodings):
            output = self.model.generate(**padded(batch), max_new_tokens=max(limits))
        written = []
        for row, (tokens, durations) in enumerate(
            zip(output.sequences.tolist(), output.durations.tolist(), strict=True)
        ):
            steps = list(zip(until_end(tokens[1:], end_tokens(self.model, {})), accumulate(durations), strict=False))
            if len(batch) > 1:  # A row goes on until all have ended, and a runaway for as long as the longest may.
                frames = int(masks[0][row].sum())
                steps = [step for step in steps[: limits[row]] if step[1] < frames]
            written.append(Written([token for token, _ in steps], [frame for _, frame in steps]))
        return written

    def follow(self, inputs: Inputs, written: Written) -> object:
        """The joint network gets the pairs on the path that was decoded, not the whole lattice."""
        blank = self.model.config.blank_token_id
        audio, words = self._sides(inputs, [token for token in written.tokens if token != blank])
        positions = list(accumulate((token != blank for token in written.tokens), initial=0))
        frames = [min(frame, len(audio) - 1) for frame in written.frames] or [0]
        return self.model.joint(
            encoder_hidden_states=audio[frames], decoder_hidden_states=words[positions[: len(frames)]]
        )

    def expected_errors(
        self,
        inputs: Inputs,
        encodings: Sequence[Encoding] | None,
        tokens: list[int],
        counter: ErrorCounter,
        options: Options,
    ) -> float:
        config = self.model.config
        durations = list(getattr(config, "durations", None) or ())
        with self.encoded_as(encodings):
            audio, words = self._sides(inputs, tokens)

        def joint(frames: slice) -> tuple[Tensor, Tensor | None]:
            logits = self.model.joint(encoder_hidden_states=audio[frames, None], decoder_hidden_states=words[None])
            return logits[..., : config.vocab_size], logits[..., config.vocab_size :] if durations else None

        return counter.transducer(joint, len(audio), tokens, config.blank_token_id, durations)

    def _sides(self, inputs: Inputs, tokens: list[int]) -> tuple[Tensor, Tensor]:
        """What the joint network receives for each frame, and after each number of tokens."""
        heard: Any = self.model.get_audio_features(**inputs)
        [audio] = heard.pooler_output
        if heard.attention_mask is not None:
            audio = audio[: max(1, int(heard.attention_mask.sum()))]
        fed = torch.tensor([[self.model.config.blank_token_id, *tokens]], device=audio.device)
        return audio, self.model.decoder(fed)[0]

    def _most_steps(self, inputs: Inputs) -> int:
        """As `generate` would allow this clip alone."""
        generation = self.model.generation_config
        if generation.max_new_tokens or generation.max_length:
            return generation.max_new_tokens or generation.max_length - 1
        frames = self.model.encoder._get_subsampling_output_length(torch.tensor([inputs["input_features"].shape[1]]))
        return self.model.max_symbols_per_step * int(frames) - 1
