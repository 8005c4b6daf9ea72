"""Many weight formats, one lazy Checkpoint."""
