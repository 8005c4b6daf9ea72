"""NeMo's models. They have no `model_type`, and `formats` reads their archives."""

from evomerge.checkpoints.family import Family

FAMILY = Family(is_common=True, inputs=("pre_encode",), statistics=(r"featurizer\.(fb|window)$",))
