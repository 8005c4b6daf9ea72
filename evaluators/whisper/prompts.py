"""What a Whisper generation config says about prompts and greedy decoding."""

from typing import Any

from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from evomerge.errors import InputError, suggest
from evomerge.speech.language_codes import own_code

from .beams import BeamRules
from .decoding import GreedyRules

# Settings under which `generate` is more than a suppressed arg-max, each with the value that turns it off.
_BEYOND_ARGMAX = {
    "return_timestamps": False,
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "renormalize_logits": False,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": None,
    "sequence_bias": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "no_speech_threshold": None,
    "logprob_threshold": None,
    "compression_ratio_threshold": None,
}


class Prompts:
    """The prompts and the rules of greedy decoding for one Whisper."""

    def __init__(self, label: str, config: Any, generation: Any, max_new_tokens: int | None) -> None:
        self._label, self._generation = label, generation
        self.multilingual = bool(getattr(generation, "is_multilingual", False))
        needed = ["is_multilingual", "no_timestamps_token_id"] + ["lang_to_id", "task_to_id"] * self.multilingual
        if missing := [key for key in needed if getattr(generation, key, None) is None]:
            raise InputError(
                f"{label}: its generation_config.json is missing or outdated (no `{missing[0]}`). "
                "Copy in that of the Whisper model that it was tuned from."
            )
        room = config.max_target_positions - (4 if self.multilingual else 2)
        if max_new_tokens and max_new_tokens > room:
            raise InputError(f"max_new_tokens is {max_new_tokens}, but {label} has room for {room}. Lower it.")
        self.room = room
        end = generation.eos_token_id
        self.rules = GreedyRules(
            end=end[0] if isinstance(end, list) else end,
            suppressed=list(generation.suppress_tokens or ()),
            suppressed_first=list(generation.begin_suppress_tokens or ()),
            max_new_tokens=max_new_tokens or min(room, generation.max_new_tokens or generation.max_length or room),
        )
        penalty = generation.length_penalty
        self.beam_rules = BeamRules(1.0 if penalty is None else penalty, generation.early_stopping or False)
        self.is_argmax = all(getattr(generation, key, None) in (None, off) for key, off in _BEYOND_ARGMAX.items())

    def language_token(self, language: str | None) -> str | None:
        """Such as `<|fr|>` for `fr`, `fra`, `French` or `fr-CA`. None if it is left to the model."""
        if not language:
            return None
        name = language.strip("<|> ").lower()
        tokens = self._generation.lang_to_id if self.multilingual else ["<|en|>"]
        token = own_code(TO_LANGUAGE_CODE.get(name, language), tokens)
        if not self.multilingual:
            if not token:
                raise InputError(f"{self._label} knows English only, not '{language}'. Use a multilingual model.")
            return None
        if not token:
            codes = [token.strip("<|>") for token in tokens]
            names = [name for name, known in TO_LANGUAGE_CODE.items() if known in codes]
            remedy = "Leave it out to have it detected." if name == "auto" else suggest(name, codes + names)
            raise InputError(f"{self._label} has no language '{language}'. {remedy}")
        return token

    def prompt(self, language_id: int | None, task: str) -> list[int]:
        generation = self._generation
        asked = [] if language_id is None else [language_id, generation.task_to_id[task]]
        return [generation.decoder_start_token_id, *asked, generation.no_timestamps_token_id]
