"""What the evaluators of PyTorch models share."""
