"""A base with a PEFT LoRA or AdaLoRA adapter, merged one tensor at a time as it is read.

The arithmetic keeps the order of operations of PEFT's `merge_and_unload`, so that the bits agree.
Where that merge gives another model than was trained, as it does for tied weights, the trained model counts.
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint, Storage, TensorInfo
from evomerge.checkpoints.deltas.adapter_keys import KEY_PREFIX, as_peft_saves, is_factor
from evomerge.checkpoints.deltas.lora_config import MERGE_IN_PEFT, AdaLoraConfig, LoraConfig, read_lora_config
from evomerge.checkpoints.folders import WEIGHT_NAMES
from evomerge.checkpoints.formats.weight_files import WeightFile
from evomerge.checkpoints.head_rows import with_own_letters
from evomerge.checkpoints.sources import Source
from evomerge.errors import InputError
from evomerge.files import hash_values, read_json
from evomerge.tensors.engine import fixed_order

_CONFIG_NAME = "adapter_config.json"
_WEIGHT_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
_WRAPPER = re.compile(r"\.(token_adapter\.base_layer|base_layer|original_module|modules_to_save(\.default)?)(?=\.)")
"""What PEFT puts between a module's name and its own tensors. Some tensors are saved under several such names."""
_SAVE_AGAIN = "Save the adapter again with PEFT's `save_pretrained`."
_OTHER_BASE = "Apply the adapter to the model that it was trained on."


def is_adapter(source: Source) -> bool:
    """An adapter's folder or weights, or a trainer's file with factors in it that lies beside an adapter's config."""
    path = source.path
    if not path.is_file():
        return (path / _CONFIG_NAME).is_file()
    if path.name in _WEIGHT_NAMES:
        return True
    may_be = path.suffix != ".json" and path.with_name(_CONFIG_NAME).is_file()
    return may_be and any(map(is_factor, WeightFile(path).tensors))


def declared_base(source: Source) -> str | None:
    """The model that the adapter says it was trained on, as `NAME@REVISION` if it pins a hub revision."""
    options = read_json(_config_path(source))
    name, revision = options.get("base_model_name_or_path"), options.get("revision")
    if not (name and isinstance(name, str)):
        return None
    return f"{name}@{revision}" if revision and not os.path.exists(name) else name


def adapter_files(source: Source) -> tuple[Path, Path]:
    """Its configuration and its weights."""
    names = (*_WEIGHT_NAMES, *(name for name in WEIGHT_NAMES if not name.endswith(".json")))
    path = source.path if source.path.is_file() else next(filter(None, map(source.fetch, names)), None)
    if path is None:
        raise InputError(f"{source.label}: no {' or '.join(_WEIGHT_NAMES)}. Copy or download the adapter again.")
    return _config_path(source), path


def _config_path(source: Source) -> Path:
    path = (source.path.parent if source.path.is_file() else source.path) / _CONFIG_NAME
    if not path.is_file():
        raise InputError(f"{source.label}: its {_CONFIG_NAME} is missing. Copy the adapter's whole folder.")
    return path


@dataclass(frozen=True)
class _Replace:
    key: str

    def apply(self, tensor: Tensor, held: Mapping[str, Tensor]) -> Tensor:
        return held[self.key].float()


@dataclass(frozen=True)
class _ReplaceRows:
    key: str
    rows: tuple[int, ...]

    def apply(self, tensor: Tensor, held: Mapping[str, Tensor]) -> Tensor:
        return tensor.float().index_copy(0, torch.tensor(self.rows), held[self.key].float())


@dataclass(frozen=True)
class _AddBias:
    key: str
    scale: float

    def apply(self, tensor: Tensor, held: Mapping[str, Tensor]) -> Tensor:
        return tensor.float() + held[self.key].float() * self.scale


@dataclass(frozen=True)
class _AddProduct:
    """W + scale·BA. With a magnitude (DoRA), the weights of each output are then rescaled to that length."""

    a: str
    b: str
    scale: float
    magnitude: str | None
    is_embedding: bool
    """An embedding is stored as (inputs, outputs), and other weights as (outputs, inputs, ...)."""

    def apply(self, tensor: Tensor, held: Mapping[str, Tensor]) -> Tensor:
        a, b = held[self.a].float(), held[self.b].float()
        product = b @ a if a.ndim == 2 else torch.conv1d(a.transpose(0, 1), b).transpose(0, 1)
        product.mul_(self.scale)
        merged = tensor.float() + (product.T if self.is_embedding else product)
        if self.magnitude is None:
            return merged
        inputs = (0,) if self.is_embedding else tuple(range(1, merged.ndim))
        length = torch.linalg.vector_norm(merged, dim=inputs, keepdim=True)
        return merged.mul_(held[self.magnitude].float().reshape(length.shape) / length)


@dataclass(frozen=True)
class _AddSingularProduct:
    """AdaLoRA's W + alpha/r·B·diag(E)·A, where r is the rank before pruning."""

    a: str
    b: str
    e: str
    alpha: float
    rank: int

    def apply(self, tensor: Tensor, held: Mapping[str, Tensor]) -> Tensor:
        product = held[self.b].float() @ (held[self.a].float() * held[self.e].float())
        return tensor.float() + product * self.alpha / (torch.tensor([float(self.rank)]) + 1e-5)


_Step = _Replace | _ReplaceRows | _AddBias | _AddProduct | _AddSingularProduct
"""One change to a tensor. It holds keys, not values, so the factors stay in the mapped file."""


class LoraCheckpoint(Checkpoint):
    def __init__(self, base: Checkpoint, adapter: Source, in_place: bool = False) -> None:
        """With `in_place`, a change to one name of a tied weight reaches the other, as in PEFT's merge."""
        self._in_place = in_place
        self.label = adapter.label
        self.folder = base.folder
        self._base = base
        self._adapter = adapter
        path = _config_path(adapter)
        self._options = read_lora_config(path)
        # PEFT goes by the layer's class, whatever the option says. The base's files do not show the class.
        if self._options.fan_in_fan_out and base.family.is_transposed is not False:
            raise InputError(f"{path}: `fan_in_fan_out` is set, and the base may be transposed. {MERGE_IN_PEFT}")

    @property
    def config(self) -> Mapping[str, Any]:
        return self._base.config

    @property
    def stored_as(self) -> Storage:
        return self._base.stored_as

    def companions(self) -> Mapping[str, Path | bytes]:
        return self._companions

    @cached_property
    def _companions(self) -> Mapping[str, Path | bytes]:
        """Kept, since a worker on another node cannot search the adapter's folder."""
        return with_own_letters(self._base, _config_path(self._adapter).parent)

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        untied = self._base.ties.keys() - self.ties.keys()
        return {name: self._base.info(name) for name in sorted(self._base.tensors.keys() | untied)}

    @cached_property
    def ties(self) -> Mapping[str, str]:
        steps = self._steps
        return {second: first for second, first in self._base.ties.items() if steps[second] == steps[first]}

    @property
    def files(self) -> tuple[Path, ...]:
        return (*self._base.files, self._file.path)

    def read(self, name: str) -> Tensor:
        tensor = self._base.read(name)
        for step in self._steps[name]:
            with fixed_order():
                tensor = step.apply(tensor, self._held)
        return tensor

    def identity(self, name: str) -> str:
        if not self._steps[name]:
            return self._base.identity(name)
        return hash_values(self._base.identity(name), self._file.digest, [asdict(step) for step in self._steps[name]])

    @cached_property
    def _file(self) -> WeightFile:
        return WeightFile(adapter_files(self._adapter)[1])

    @cached_property
    def _held(self) -> Mapping[str, Tensor]:
        keys = as_peft_saves(self._file.tensors, self._base.tensors, self._file.path)
        return {key: self._file.tensors[own] for own, key in keys.items()}

    @cached_property
    def _steps(self) -> Mapping[str, tuple[_Step, ...]]:
        return _Planner(self._base, self._file.path, self._held, self._options).plan(self._in_place)

    def __getstate__(self) -> dict[str, Any]:
        """Another process maps the file for itself."""
        return {key: value for key, value in vars(self).items() if key != "_held"}


class _Planner:
    """Assigns every key of an adapter to a tensor of the base, or refuses the adapter.

    A `module` is spelled as in the adapter, and a `name` as in the base.
    """

    def __init__(self, base: Checkpoint, path: Path, held: Mapping[str, Tensor], options: LoraConfig) -> None:
        self._base = base
        self._path = path
        self._held = held
        self._options = options
        self._unclaimed = set(held)
        self._names = base.tensors.keys() | base.ties.keys()
        self._shared = base.ties if base.config.get("tie_word_embeddings", True) else {}
        self._steps: dict[str, list[_Step]] = defaultdict(list)
        self._copies: dict[str, _Replace] = {}
        self._own: dict[str, list[_Step]] = {}
        """Of the steps that a tied weight's names share, the factors and rows that each name was trained with."""

        # An adapter of a model without its head sees only what the generation model keeps under `model.`.
        roots = {key.removeprefix(KEY_PREFIX).partition(".")[0] for key in held}
        self._root = "" if roots & {name.partition(".")[0] for name in self._names} else "model."

    def plan(self, in_place: bool) -> dict[str, tuple[_Step, ...]]:
        """For each name of the base, the changes in the order in which PEFT makes them."""
        if not self._unclaimed:
            raise self._refusal(f"it holds no tensors. {_SAVE_AGAIN}")
        self._claim_whole_tensors()
        for name in sorted(self._names, key=lambda name: (name in self._shared, name)):
            if name.startswith(self._root):
                self._claim_changes(name)
        if self._unclaimed:
            raise self._refusal(self._explain(min(self._unclaimed)))
        for second, first in self._base.ties.items():
            self._tie_copies(second, first)
        return {name: self._steps_of(name, in_place) for name in self._names}

    def _steps_of(self, name: str, in_place: bool) -> tuple[_Step, ...]:
        if name in self._copies:
            return (self._copies[name],)
        steps = self._steps[self._shared.get(name, name)]
        if in_place or name not in {*self._shared, *self._shared.values()}:
            return tuple(steps)
        return (*(step for step in steps if isinstance(step, _Replace)), *self._trained_changes(name))

    def _trained_changes(self, name: str) -> list[_Step]:
        """An output layer that was trained with the embedding's change gets that very step, and so stays tied."""
        own = self._own.get(name, [])
        match self._own.get(self._shared.get(name, name), []), own:
            case [_ReplaceRows()] as followed, []:
                return followed
            case [_ReplaceRows() as first], [_ReplaceRows() as second] if first.rows == second.rows:
                return [first] if self._equal(first.key, second.key) else own
            case [_AddProduct(magnitude=None) as first], [_AddProduct() as second] if self._options.ties_factors:
                return [first] if first.scale == second.scale else own
        return own

    def _claim_whole_tensors(self) -> None:
        """Trained biases, saved embeddings and `modules_to_save`."""
        for key in sorted(self._unclaimed):
            name = self._root + _WRAPPER.sub("", key).removeprefix(KEY_PREFIX)
            if name not in self._names or not key.startswith(KEY_PREFIX):
                continue
            step = _Replace(self._claim(key, name, self._base.info(name).shape))
            if ".original_module." not in key and self._is_copied(name):
                first: _Step = self._copies.setdefault(name, step)
            elif steps := self._steps[self._shared.get(name, name)]:
                first = steps[0]
            else:
                steps.append(first := step)
            if isinstance(first, _Replace) and not self._equal(first.key, key):
                raise self._refusal(f"{first.key} and {key} differ, but are one tensor in the base. {_OTHER_BASE}")

    def _claim_changes(self, name: str) -> None:
        module, _, kind = name.removeprefix(self._root).rpartition(".")
        if self._options.copies(module) and name not in self._copies:
            raise self._refusal(self._lacks(f"{KEY_PREFIX}{module}.{kind}", "modules_to_save"))
        if kind != "weight" or len(self._base.info(name).shape) < 2:
            return
        steps = self._steps[self._shared.get(name, name)]
        shared = len(steps)
        follows_embedding = name in self._shared and self._options.ties_factors
        if self._options.targets(module) or follows_embedding:
            if name in self._copies:
                raise self._refusal(f"{name} is in both `target_modules` and `modules_to_save`. {MERGE_IN_PEFT}")
            if isinstance(self._options, AdaLoraConfig):
                steps.append(self._claim_singular_factors(name, module, self._options))
            else:
                steps.append(self._claim_factors(name, module))
                if follows_embedding:
                    self._check_tied_factors(steps)
            if self._options.lora_bias:
                self._claim_bias(module)
        key = f"{KEY_PREFIX}{module}.token_adapter.trainable_tokens_delta"
        # A tied output layer follows the embedding's rows, and is in the file only if the embedding layers were saved.
        followed = next((step.rows for step in steps if isinstance(step, _ReplaceRows)), ())
        rows = self._options.tokens(module) or followed
        if rows != followed or (rows and key in self._unclaimed):
            steps.append(self._claim_rows(key, name, rows))
        self._check_one_method(name, steps)
        self._own[name] = steps[shared:]

    def _check_one_method(self, name: str, steps: list[_Step]) -> None:
        """PEFT nests its wrappers when trained tokens meet another method, and its merge then leaves some in place."""
        kinds = {type(step) for step in steps}
        has_factors = kinds & {_AddProduct, _AddSingularProduct}
        if _ReplaceRows in kinds and (has_factors or {name, self._shared.get(name)} & self._copies.keys()):
            raise self._refusal(
                f"`trainable_token_indices` and `target_modules` or `modules_to_save` both change {name}. "
                "Train the adapter with only one of them on the embedding and the output layer."
            )

    def _claim_factors(self, name: str, module: str) -> _AddProduct:
        stem, rank = KEY_PREFIX + module, self._options.rank(module)
        outputs, inputs, *kernel = self._base.info(name).shape
        if len(kernel) > 1:
            raise self._refusal(f"{name} belongs to a {len(kernel)}-D convolution. {MERGE_IN_PEFT}")
        a, b = f"{stem}.lora_embedding_A", f"{stem}.lora_embedding_B"
        if is_embedding := a in self._unclaimed or b in self._unclaimed:
            outputs, inputs = inputs, outputs
        else:
            a, b = f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"
        if (a in self._unclaimed) != (b in self._unclaimed):
            raise self._refusal(f"it holds only one of {a} and {b}. {_SAVE_AGAIN}")
        self._claim(a, name, (rank, inputs, *kernel))
        self._claim(b, name, (outputs, rank, *(1 for _ in kernel)))
        magnitude = None
        if self._options.use_dora:
            magnitude = self._claim_magnitude(name, stem, (1, outputs, 1) if kernel else (outputs,))
        return _AddProduct(a, b, self._options.scale(module), magnitude, is_embedding)

    def _claim_singular_factors(self, name: str, module: str, options: AdaLoraConfig) -> _AddSingularProduct:
        outputs, inputs, *kernel = self._base.info(name).shape
        if kernel:
            raise self._refusal(f"{name} belongs to a convolution. {MERGE_IN_PEFT}")
        a, b, e = (f"{KEY_PREFIX}{module}.lora_{letter}" for letter in "ABE")
        kept = min(self._held[e].numel(), options.init_r) if e in self._held else options.init_r
        for key, shape in (a, (kept, inputs)), (b, (outputs, kept)), (e, (kept, 1)):
            self._claim(key, name, shape)
        self._unclaimed.discard(f"{KEY_PREFIX}{module}.ranknum")  # It is `init_r`, in a model that was saved whole.
        return _AddSingularProduct(a, b, e, options.lora_alpha, options.init_r)

    def _claim_magnitude(self, name: str, stem: str, shape: tuple[int, ...]) -> str:
        key = self._claim(f"{stem}.lora_magnitude_vector", name, shape, "use_dora")
        # Saving the embedding layers writes their magnitudes a second time.
        if f"{key}.weight" in self._unclaimed and self._equal(key, f"{key}.weight"):
            self._unclaimed.remove(f"{key}.weight")
        return key

    def _claim_bias(self, module: str) -> None:
        name = f"{self._root}{module}.bias"
        if name not in self._names:
            raise self._refusal(
                f"`lora_bias` is set, but {module} has no bias to add it to, so PEFT cannot merge it either. "
                "Train the adapter without that option or without that module."
            )
        key = self._claim(f"{KEY_PREFIX}{module}.lora_B.bias", name, self._base.info(name).shape, "lora_bias")
        self._steps[name].append(_AddBias(key, self._options.scale(module)))

    def _claim_rows(self, key: str, name: str, rows: tuple[int, ...]) -> _ReplaceRows:
        count, *width = self._base.info(name).shape
        if max(rows) >= count:
            raise self._refusal(
                f"`trainable_token_indices` has {max(rows)}, but {name} has {count} rows. {_OTHER_BASE}"
            )
        return _ReplaceRows(self._claim(key, name, (len(rows), *width), "trainable_token_indices"), rows)

    def _claim(self, key: str, name: str, shape: tuple[int, ...], option: str = "target_modules") -> str:
        if key not in self._unclaimed:
            raise self._refusal(self._lacks(key, option))
        tensor = self._held[key]
        if tensor.shape != shape:
            raise self._refusal(
                f"{key} has shape {tuple(tensor.shape)}, but {_CONFIG_NAME} and {name} of {self._base.label} "
                f"call for {shape}. {_OTHER_BASE} If tokens were added to that model, save it with them first."
            )
        if tensor.is_floating_point() != self._base.info(name).dtype.is_floating_point:
            raise self._refusal(f"{key} is stored as {tensor.dtype}. Save the adapter without quantising it.")
        self._unclaimed.remove(key)
        return key

    def _check_tied_factors(self, steps: list[_Step]) -> None:
        """PEFT loads both pairs into the same memory, so it would discard one of two that differ."""
        pairs, held = [step for step in steps if isinstance(step, _AddProduct)], self._held
        first, last = pairs[0], pairs[-1]
        if not (torch.equal(held[first.a], held[last.b].T) and torch.equal(held[first.b], held[last.a].T)):
            raise self._refusal(f"`ensure_weight_tying` is set, but the tied factors differ. {MERGE_IN_PEFT}")

    def _tie_copies(self, second: str, first: str) -> None:
        if first not in self._copies:
            return
        if second in self._copies and self._equal(self._copies[second].key, self._copies[first].key):
            self._copies[second] = self._copies[first]
        elif second in self._shared and second.startswith(self._root) and self._options.ties_copies:
            raise self._refusal(f"`ensure_weight_tying` is set, but {second} is not saved as {first}. {MERGE_IN_PEFT}")

    def _is_copied(self, name: str) -> bool:
        module = name.removeprefix(self._root).rpartition(".")[0]
        return self._options.copies(module) or (name in self._shared and self._options.ties_copies)

    def _equal(self, key: str, other: str) -> bool:
        return key == other or torch.equal(self._held[key], self._held[other])

    def _lacks(self, key: str, option: str) -> str:
        return f"it lacks {key}, which `{option}` calls for on {self._base.label}. {_OTHER_BASE}"

    def _explain(self, key: str) -> str:
        """Why a key was left over."""
        module = _WRAPPER.sub("", key).removeprefix(KEY_PREFIX).partition(".lora_")[0]
        if {self._root + module, f"{self._root}{module}.weight"} & self._names or ".token_adapter." in key:
            return f"no option in {_CONFIG_NAME} accounts for {key}. {MERGE_IN_PEFT}"
        return f"{key} has no counterpart in {self._base.label}. {_OTHER_BASE}"

    def _refusal(self, message: str) -> InputError:
        return InputError(f"{self._path}: {message}")
