"""Evaluator plug-ins: weights and audio become text."""
