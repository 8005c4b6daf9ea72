"""The evaluator of ESPnet models."""

from .evaluator import EspnetEvaluator

__all__ = ["EspnetEvaluator"]
