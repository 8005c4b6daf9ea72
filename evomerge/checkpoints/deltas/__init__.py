"""Models that are stored as a difference from their base: adapters and task vectors."""
