"""A PyTorch model that stays in memory while candidates' weights are swapped in."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from evomerge.calibration.layers import checkpoint_names
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.errors import InputError
from evomerge.files import hash_values
from evomerge.tensors.products import linear

Build = Callable[[torch.dtype], nn.Module]
"""Makes a model, with any weights. It saves memory by making it in this dtype, and on the device, at once."""

Names = Callable[[str], bool]
"""Chooses tensors by their names in a checkpoint."""


Naming = Callable[[nn.Module, Sequence[str]], Mapping[str, str]]
"""Given a checkpoint's names, what it calls each of the model's tensors."""


class Resident:
    """A model in memory for each precision. Each takes on what differs in the candidate when it is next used."""

    def __init__(
        self, build: Build, device: str, config: str, ignored: Names | None = None, naming: Naming | None = None
    ) -> None:
        """`build` is not called until the first load. Callables must pickle.

        `config` is what messages call the model's description. `ignored` tensors are never read, and may be absent.
        With a `naming`, a tensor that has no place in the model is passed over.
        """
        self._naming = naming
        self._named: tuple[Sequence[str], Mapping[str, str]] = (), {}
        self._build, self._device, self._config, self._ignored = build, device, config, ignored
        self._models: dict[torch.dtype, nn.Module] = {}
        self._held: dict[torch.dtype, dict[str, str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without weights."""
        return type(self), (self._build, self._device, self._config, self._ignored, self._naming)

    @torch.inference_mode()
    def load(self, candidate: Checkpoint) -> None:
        """Parameters and saved buffers. A tensor that the model ties to another may be absent, or be untied."""
        model, held = self._made(torch.float32), self._held[torch.float32]
        if self._naming and candidate.names != self._named[0]:
            self._named = candidate.names, self._naming(model, candidate.names)
            vars(model)["checkpoint_names"] = self._named[1]
        slots = self._slots(model)
        given = {name for name in candidate.names if self._wanted(name) and (name in slots or not self._naming)}
        covered = {id(tensor) for name, (_, tensor) in slots.items() if name in given}
        for name in sorted(slots.keys() | given):
            if name not in slots:
                raise self._misfit(candidate, f"it has no place for {name}")
            if id(tensor := slots[name][1]) not in covered:
                raise self._misfit(candidate, f"{name} is missing")
            if name in given and candidate.info(name).shape != tensor.shape:
                raise self._misfit(candidate, f"{name} is {candidate.info(name).shape}, not {tuple(tensor.shape)}")
        wanted = {name: candidate.identity(name) for name in slots if name in given}
        _update(model, slots, held, wanted, partial(candidate.read_on, device=self._device))

    @torch.inference_mode()
    def model(self, dtype: torch.dtype = torch.float32) -> Any:
        """With the weights of the last load."""
        model, wanted = self._made(dtype), self._held[torch.float32]
        if self._held[dtype] != wanted:
            full = self._slots(self._models[torch.float32])
            _update(model, self._slots(model), self._held[dtype], wanted, lambda name: full[name][1])
        return model

    def release(self) -> None:
        """The copies in other precisions."""
        for dtype in self._models.keys() - {torch.float32}:
            del self._models[dtype], self._held[dtype]

    def identity(self, part: Names) -> str:
        """A key for some of the loaded weights, such as the encoder's."""
        return hash_values({name: one for name, one in sorted(self._held[torch.float32].items()) if part(name)})

    def names_within(self, *parts: nn.Module) -> set[str]:
        """What checkpoints call the tensors of some parts of the float32 model."""
        own = {id(tensor) for part in parts for tensor in part.state_dict(keep_vars=True).values()}
        return {name for name, (_, tensor) in self._slots(self._models[torch.float32]).items() if id(tensor) in own}

    @property
    def _names(self) -> Mapping[str, str]:
        return checkpoint_names(self._models[torch.float32])

    def _wanted(self, name: str) -> bool:
        return not (self._ignored and self._ignored(name))

    def _slots(self, model: nn.Module) -> dict[str, tuple[str, Tensor]]:
        """By a checkpoint's name for each tensor, the model's own name and the tensor."""
        state = model.state_dict(keep_vars=True)
        return {name: (own, state[own]) for own, name in self._names.items() if self._wanted(name)}

    @torch.inference_mode(False)  # Or no gradient could pass through its weights.
    def _made(self, dtype: torch.dtype) -> nn.Module:
        if dtype not in self._models:
            if self._device == "cuda":
                # Full fidelity means float32, which cuDNN's convolutions do not use unasked.
                torch.backends.cudnn.allow_tf32 = False
                # cuDNN's attention builds a plan for each new shape, and nearly every step of decoding has one.
                torch.backends.cuda.enable_cudnn_sdp(False)
            model = self._build(dtype).to(self._device).eval().requires_grad_(False)
            # What is not saved, such as a rotary embedding's frequencies, keeps the precision that it was made in.
            for tensor in model.state_dict(keep_vars=True).values():
                if tensor.is_floating_point() and tensor.dtype != dtype:
                    tensor.data = tensor.data.to(dtype)
            for module in model.modules():
                if type(module) is nn.Linear:
                    module.forward = partial(_apply, module)  # type: ignore[method-assign]
            self._models[dtype], self._held[dtype] = model, {}
        return self._models[dtype]

    def _misfit(self, candidate: Checkpoint, problem: str) -> InputError:
        return InputError(
            f"the weights of {candidate.label} do not fit {self._config}: {problem}. "
            "Use weights and a configuration that were saved together."
        )


def _apply(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


def _update(
    model: nn.Module,
    slots: dict[str, tuple[str, Tensor]],
    held: dict[str, str],
    wanted: dict[str, str],
    read: Callable[[str], Tensor],
) -> None:
    """`held` and `wanted` are identities. `held` stays true if a read fails."""
    firsts: dict[int, str] = {}
    for name, identity in wanted.items():
        own, tensor = slots[name]
        first = firsts.setdefault(id(tensor), name)
        if wanted[first] != identity:
            owner, _, key = own.rpartition(".")
            with torch.inference_mode(False):
                tensor = nn.Parameter(tensor.clone(), False) if isinstance(tensor, nn.Parameter) else tensor.clone()
            setattr(model.get_submodule(owner), key, tensor)
            held.pop(name, None)
        elif first != name:  # Tied to one that has just been loaded.
            held[name] = identity
        if held.get(name) != identity:
            tensor.copy_(read(name))
            held[name] = identity
    for name in held.keys() - wanted.keys():
        del held[name]
