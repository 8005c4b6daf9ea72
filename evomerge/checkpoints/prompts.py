"""Which language and task a merge forces, from those that its parents force."""

from collections.abc import Iterable
from dataclasses import replace

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.family import Prompt

DETECTED = "auto"
"""A recipe's word for forcing no language."""


def stated_prompts(models: Iterable[Checkpoint], reference: Checkpoint) -> list[Prompt]:
    return list(filter(None, (reference.family.own_prompt(model, reference) for model in models)))


def prompt_of(model: Checkpoint, reference: Checkpoint) -> Prompt:
    """A model whose files say nothing, such as a bare file of weights, has the reference's."""
    own_prompt = reference.family.own_prompt
    return own_prompt(model, reference) or own_prompt(reference, reference) or Prompt()


def agreed_prompt(parents: Iterable[Checkpoint], reference: Checkpoint) -> Prompt:
    """Whatever the parents differ in is not forced."""
    prompts = stated_prompts(parents, reference)
    if not prompts:
        return prompt_of(reference, reference)
    agreed = prompts[0] if len({prompt.language for prompt in prompts}) == 1 else Prompt()
    tasks = {prompt.task for prompt in prompts}
    return replace(agreed, task=tasks.pop() if len(tasks) == 1 else "transcribe")
