"""What trainers leave: the checkpoints of one run, and the metrics that were logged for them."""
