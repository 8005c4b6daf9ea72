"""A run's results, as tables and sentences."""
