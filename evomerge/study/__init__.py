"""The study file, and its models and data opened and checked."""
