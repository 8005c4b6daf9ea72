"""The evaluator protocol, text normalisers and error counts."""
