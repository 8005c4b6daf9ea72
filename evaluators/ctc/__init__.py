"""The evaluator of wav2vec2 and its kin."""

from .evaluator import CtcEvaluator

__all__ = ["CtcEvaluator"]
