"""Moving a checkpoint's tensors into files, one at a time."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.errors import RunError


def read_as_stated(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    """On the CPU, contiguous, and of the shape and dtype that a header has promised. Not copied if it is so already."""
    info, tensor = checkpoint.info(name), checkpoint.read(name)
    if tensor.shape != info.shape:
        raise RunError(f"{checkpoint.label}: {name} came out as {tuple(tensor.shape)}, but should be {info.shape}.")
    return tensor.detach().to("cpu", info.dtype).contiguous()


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """Of a contiguous tensor. NumPy lacks some dtypes, and `reshape` may leave a lone element any stride."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def stream(checkpoint: Checkpoint, places: Mapping[str, tuple[Path, int]]) -> None:
    """Write each named tensor at its offset in an existing file. A tied tensor is read once for all its names."""
    grouped = defaultdict(list)
    for name, place in places.items():
        grouped[checkpoint.ties.get(name, name)].append(place)
    for name, homes in grouped.items():
        content = raw_bytes(read_as_stated(checkpoint, name))
        for path, offset in homes:
            with path.open("r+b") as file:
                file.seek(offset)
                file.write(content)
        del content  # Before the next one is computed.
