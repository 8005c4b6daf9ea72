"""Scoring one model."""

from collections.abc import Callable, Sequence
from pathlib import Path

from evomerge.checkpoints.loader import ModelLoader
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge.evaluation.normalizers import NORMALIZERS
from evomerge.evaluation.single_model import Evaluation, evaluate_model
from evomerge.evaluation.speech_set import SpeechSet
from evomerge.merging.compatibility import ModelCompatibilityAnalyzer
from evomerge.tensors.device import choose_device


def evaluate(
    model: str | Path,
    data: str | Path | Sequence[str | Path],
    *,
    language: str | None = None,
    normalizer: str = "plain",
    max_new_tokens: int | None = None,
    reference: str | Path | None = None,
    device: str = "auto",
    on_progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Score a model or adapter on one or more manifests.

    `reference` supplies the configuration and tokenizer that a bare file or a trainer's checkpoint lacks, and is an
    adapter's base. `on_progress` gets the utterances done, and their total.
    """
    options = EvaluatorOptions.parse({"normalizer": normalizer, "max_new_tokens": max_new_tokens})
    paths = [data] if isinstance(data, str | Path) else data
    if not paths:
        raise InputError("there is nothing to score. Name at least one manifest.")
    load = ModelLoader(str(reference) if reference else None)
    checkpoint, supplier = load(str(model)), load(str(reference or model))
    evaluator = open_evaluator(supplier, options, choose_device(device))
    evaluator.check_language(language)
    sets = {str(path): SpeechSet(Path(path), language, evaluator, NORMALIZERS[options.normalizer]) for path in paths}
    ModelCompatibilityAnalyzer().check(supplier, [checkpoint])
    return evaluate_model(checkpoint, evaluator, sets, on_progress)
