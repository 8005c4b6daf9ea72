"""A recipe on disk becomes a model folder, validated and with its provenance."""
