"""The evaluator that runs the user's own decoder."""

from .evaluator import CommandEvaluator

__all__ = ["CommandEvaluator"]
