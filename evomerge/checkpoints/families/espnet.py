"""ESPnet's models. They have no `model_type`, and `formats` reads their files."""

from evomerge.checkpoints.family import Family

FAMILY = Family(
    is_common=True,
    modules=dict.fromkeys(("preencoder", "postencoder", "prompt_encoder", "prompt_proj", "embed_proj"), "encoder"),
    inputs=("preencode", r"(^|\.)normalize\."),
    statistics=(r"(normalize\.(mean|std)|logmel\.melmat)$",),
    token_layers=("ctc_lo",),
)
