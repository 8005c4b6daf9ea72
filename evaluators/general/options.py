"""A study's decoding options, checked against the model's `generate` and its processor."""

import copy
import inspect
from typing import Any, NamedTuple

import transformers

from evomerge.errors import InputError, suggest
from evomerge.evaluation.evaluator import EvaluatorOptions

from .architecture import Options
from .processing import request_options

_SAME_EVERY_TIME = "a candidate must get the same score every time"
_REFUSED = {
    **dict.fromkeys(("do_sample", "temperature", "top_k", "top_p", "max_time"), _SAME_EVERY_TIME),
    **dict.fromkeys(("max_new_tokens", "max_length"), "that is `evaluator.max_new_tokens`"),
    "num_beams": "that is `evaluator.beam_size`",
    **dict.fromkeys(("num_return_sequences", "return_dict_in_generate"), "there is one transcript for each clip"),
}
_FIXED = {"do_sample": False, "num_return_sequences": 1, "return_dict_in_generate": False, "disable_compile": True}


class Decoding(NamedTuple):
    """The arguments of the processor's request, and those of `generate` for greedy decoding."""

    request: Options
    greedy: Options
    beams: int


def checked_decoding(options: EvaluatorOptions, model: Any, processor: Any, has_decoder: bool) -> Decoding:
    """CTC models and transducers have no decoder."""
    given = {key: value for key, value in options.decoding.items() if value is not None}
    request = {key: given.pop(key) for key in request_options(processor) & given.keys()}
    if not has_decoder:
        asked = [*(f"decoding.{key}" for key in given), *["max_new_tokens"] * bool(options.max_new_tokens)]
        for key in asked + ["beam_size"] * ((options.beam_size or 1) > 1):
            raise InputError(f"Transformers decodes this model greedily, frame by frame. Remove `{key}`.")
        return Decoding(request, {}, 1)

    generation = copy.deepcopy(model.generation_config)
    settings = {key for key in vars(transformers.GenerationConfig()) if not key.startswith("_")}
    own = _parameters(model.generate) - _parameters(transformers.GenerationMixin.generate) - {"args"}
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
    return Decoding(request, given | _FIXED | {"num_beams": 1}, options.beam_size or generation.num_beams or 1)


def _parameters(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)
