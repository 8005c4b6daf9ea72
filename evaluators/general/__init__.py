"""The evaluator of whatever else Transformers can transcribe with."""

from .evaluator import TransformersEvaluator

__all__ = ["TransformersEvaluator"]
