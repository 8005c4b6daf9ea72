"""OpenAI's Whisper, and the models that are distilled from it."""

from collections.abc import Mapping, Sequence
from typing import Any

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.families.whisper.prompt import GENERATION, in_language, own_prompt, prompted
from evomerge.checkpoints.families.whisper.runtime_files import with_runtime_files
from evomerge.checkpoints.family import Companions, Family, Origins, Prompt
from evomerge.checkpoints.views import as_companion, read_companion


class Whisper(Family):
    """A family whose decoder is prompted with a language and a task, and whose folders other runtimes convert."""

    def own_prompt(self, model: Checkpoint, reference: Checkpoint) -> Prompt | None:
        return own_prompt(model, reference)

    def prompted(self, model: Checkpoint, prompt: Prompt, language: str | None = None) -> Checkpoint:
        return prompted(model, in_language(prompt, language, model) if language else prompt)

    def restacked_files(self, files: Companions, modules: Sequence[str], origins: Origins) -> Companions:
        """Word timestamps use listed (layer, head) pairs of the decoder. Each pair follows its layer."""
        generation = read_companion(files, GENERATION)
        if "decoder" not in modules or not generation:
            return files
        heads = []
        for new, (model, old) in enumerate(origins):
            listed = read_companion(model.companions(), GENERATION).get("alignment_heads") or ()
            heads += [[new, head] for layer, head in listed if layer == old]
        if heads == (generation.pop("alignment_heads", None) or []):
            return files
        if heads:
            generation["alignment_heads"] = heads
        return {**files, GENERATION: as_companion(generation)}

    def exported(self, config: Mapping[str, Any], files: Companions) -> tuple[Mapping[str, Any], Companions]:
        """whisper.cpp's converter takes `max_length` for the number of the decoder's positions."""
        return {**config, "max_length": config.get("max_target_positions", 448)}, with_runtime_files(files)


FAMILY = Whisper(
    model_types=("whisper",),
    is_common=True,
    transcribes=True,
    is_transposed=False,
    modules={"proj_out": "decoder"},
    roles={"embedding": ("proj_out", r"encoder\.conv[12]\.")},
    output_layers=("proj_out",),
    ties={"proj_out.weight": "model.decoder.embed_tokens.weight"},
    tie_signs={"proj_out.weight": "model.decoder.layers."},
    token_spellings={"<|nocaptions|>": "<|nospeech|>"},
    implied_tokens={"<|notimestamps|>": tuple(f"<|{step * 0.02:.2f}|>" for step in range(1501))},
)


def is_whisper(reference: Checkpoint) -> bool:
    return isinstance(reference.family, Whisper)
