"""GPT-2, whose layers are `Conv1D`s."""

from evomerge.checkpoints.family import Family

FAMILY = Family(model_types=("gpt2",), is_transposed=True)
