"""The evaluator of Hugging Face Whisper models."""

from .evaluator import Fidelity, WhisperEvaluator

__all__ = ["Fidelity", "WhisperEvaluator"]
