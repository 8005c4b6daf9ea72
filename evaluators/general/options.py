"""A study's decoding options, checked against the model's `generate` and its processor."""

import copy
from typing import Any, NamedTuple

import transformers

from evomerge.errors import InputError, suggest
from evomerge.evaluation.evaluator import EvaluatorOptions

from .architecture import Options
from .processing import parameters_of, request_options

_SAME_EVERY_TIME = "a candidate must get the same score every time"
_REFUSED = {
    **dict.fromkeys(("do_sample", "temperature", "top_k", "top_p", "max_time"), _SAME_EVERY_TIME),
    **dict.fromkeys(("max_new_tokens", "max_length"), "that is `evaluator.max_new_tokens`"),
    "num_beams": "that is `evaluator.beam_size`",
    **dict.fromkeys(("num_return_sequences", "return_dict_in_generate"), "there is one transcript for each clip"),
}
_FIXED = {"do_sample": False, "num_return_sequences": 1, "return_dict_in_generate": False, "disable_compile": True}


class Decoding(NamedTuple):
    """How a study has a model decoded."""

    prompt: str | None
    request: Options
    """The other arguments of the processor's request."""

    greedy: Options
    """Those of `generate`, but for the next two."""

    beams: int = 1
    most_tokens: int | None = None

    @property
    def full(self) -> Options:
        limit = {"max_new_tokens": self.most_tokens} if self.most_tokens else {}
        return {**self.greedy, "num_beams": self.beams, **limit}


def checked_decoding(options: EvaluatorOptions, model: Any, processor: Any, has_decoder: bool) -> Decoding:
    """CTC models and transducers have no decoder."""
    given = {key: value for key, value in options.decoding.items() if value is not None}
    request = {key: given.pop(key) for key in request_options(processor) & given.keys()}
    if not has_decoder:
        asked = [*(f"decoding.{key}" for key in given), *["max_new_tokens"] * bool(options.max_new_tokens)]
        for key in asked + ["beam_size"] * ((options.beam_size or 1) > 1):
            raise InputError(f"Transformers decodes this model greedily, frame by frame. Remove `{key}`.")
        return Decoding(options.prompt, request, {})

    generation = copy.deepcopy(model.generation_config)
    settings = {key for key in vars(transformers.GenerationConfig()) if not key.startswith("_")}
    own = parameters_of(model.generate) - parameters_of(transformers.GenerationMixin.generate) - {"args"}
    if "tgt_lang" in own and "tgt_lang" not in given:
        raise InputError(
            "this model translates into the language that `generate` is given, which is one for the whole study. "
            "Name that of the speech, as in `evaluator: {decoding: {tgt_lang: fra}}`."
        )
    for key in given:
        if key in _REFUSED:
            raise InputError(f"decoding.{key} cannot be set: {_REFUSED[key]}. Remove it.")
        if key not in settings | own:
            known = (settings | own | request_options(processor)) - _REFUSED.keys()
            raise InputError(f"decoding.{key}: this model has no such option. {suggest(key, known)}")
    try:
        generation.update(**{key: value for key, value in given.items() if key in settings})
    except (TypeError, ValueError) as error:
        raise InputError(f"decoding: {' '.join(str(error).split())}") from None
    beams = options.beam_size or generation.num_beams or 1
    return Decoding(options.prompt, request, given | _FIXED | {"num_beams": 1}, beams, options.max_new_tokens)
