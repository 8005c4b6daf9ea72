"""Which tensors a fine-tune has left as its base has them."""

import torch
from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint


def is_frozen(name: str, model: Checkpoint, base: Checkpoint, rounded: bool = False) -> bool:
    """If it may be `rounded`, the base's values saved in a narrower dtype count too."""
    if not all(name in one.tensors or name in one.ties for one in (model, base)):
        return False
    if model.identity(name) == base.identity(name):
        return True
    if model.low_rank(name) or model.info(name).shape != base.info(name).shape:
        return False
    ours, theirs = model.read(name), base.read(name)
    dtype = ours.dtype if rounded else torch.promote_types(ours.dtype, theirs.dtype)
    return all(torch.equal(a.to(dtype), b.to(dtype)) for a, b in zip(_parts(ours), _parts(theirs), strict=True))


def _parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """Most tensors that differ do so at once."""
    return tensor.reshape(-1).split(2**16)
