"""What a study's models bring to their transcripts beside their weights: a forced language, or letters of their own."""

from collections.abc import Iterable, Mapping
from typing import Any

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.ctc import head_tokens
from evomerge.checkpoints.prompts import DETECTED, prompt_of, stated_prompts
from evomerge.evaluation.speech_set import SpeechSet
from evomerge.files import hash_values
from evomerge.study.modules import has_own_head


def study_language(parents: Iterable[Checkpoint], reference: Checkpoint) -> str | None:
    """For its recipes. Where the parents differ, a candidate that leaves some out must not force the others'."""
    languages = {prompt.language for prompt in stated_prompts(parents, reference)}
    return DETECTED if len(languages) > 1 else None


def own_prompts(models: Mapping[str, Checkpoint], reference: Checkpoint, sets: Iterable[SpeechSet]) -> dict[str, Any]:
    """Of the models that are prompted otherwise than the reference, on some clip of these sets."""
    is_left_to_models = any(not utterance.language for data in sets for utterance in data.utterances)

    def forced(model: Checkpoint) -> list[str | None]:
        prompt = prompt_of(model, reference)
        return [prompt.language if is_left_to_models else None, prompt.task]

    usual = forced(reference)
    return {f"the language and task of {name}": forced(one) for name, one in models.items() if forced(one) != usual}


def own_letters(models: Mapping[str, Checkpoint], reference: Checkpoint) -> dict[str, str]:
    """Of the CTC models that are read with another vocabulary than the reference's."""
    owners = {name: model for name, model in models.items() if has_own_head(model, reference)}
    return {f"the vocabulary of {name}": hash_values(head_tokens(model)) for name, model in owners.items()}


def own_inputs(models: Mapping[str, Checkpoint], reference: Checkpoint, sets: Iterable[SpeechSet]) -> dict[str, Any]:
    """What a resume checks. A vocabulary above a trainer's checkpoint counts, since the next run may replace it."""
    apart = {name: one for name, one in models.items() if one.folder and not (one.folder / "vocab.json").is_file()}
    return own_prompts(models, reference, sets) | own_letters(apart, reference)
