"""Pools of workers, and the tasks that they run."""
