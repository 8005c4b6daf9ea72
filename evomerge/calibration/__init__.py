"""What is fitted to audio: each model's statistics, and the refit of a merge."""
