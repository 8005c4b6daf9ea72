"""Which of an adapter's tensors change which of its base's.

Where PEFT's merge gives another model than was trained, as it does for tied weights, the trained model counts.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.deltas.adapter_files import CONFIG_NAME
from evomerge.checkpoints.deltas.adapter_keys import KEY_PREFIX
from evomerge.checkpoints.deltas.lora_config import MERGE_IN_PEFT, AdaLoraConfig, LoraConfig
from evomerge.checkpoints.deltas.lora_steps import AddBias, AddProduct, AddSingularProduct, Replace, ReplaceRows, Step
from evomerge.errors import InputError

_WRAPPER = re.compile(r"\.(token_adapter\.base_layer|base_layer|original_module|modules_to_save(\.default)?)(?=\.)")
"""What PEFT puts between a module's name and its own tensors. Some tensors are saved under several such names."""


_SAVE_AGAIN = "Save the adapter again with PEFT's `save_pretrained`."


_OTHER_BASE = "Apply the adapter to the model that it was trained on."


class LoraPlanner:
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
        self._steps: dict[str, list[Step]] = defaultdict(list)
        self._copies: dict[str, Replace] = {}
        self._own: dict[str, list[Step]] = {}
        """Of the steps that a tied weight's names share, the factors and rows that each name was trained with."""

        # An adapter of a model without its head sees only what the generation model keeps under `model.`.
        roots = {key.removeprefix(KEY_PREFIX).partition(".")[0] for key in held}
        self._root = "" if roots & {name.partition(".")[0] for name in self._names} else "model."

    def plan(self, in_place: bool) -> dict[str, tuple[Step, ...]]:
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

    def _steps_of(self, name: str, in_place: bool) -> tuple[Step, ...]:
        if name in self._copies:
            return (self._copies[name],)
        steps = self._steps[self._shared.get(name, name)]
        if in_place or name not in {*self._shared, *self._shared.values()}:
            return tuple(steps)
        return (*(step for step in steps if isinstance(step, Replace)), *self._trained_changes(name))

    def _trained_changes(self, name: str) -> list[Step]:
        """An output layer that was trained with the embedding's change gets that very step, and so stays tied."""
        own = self._own.get(name, [])
        match self._own.get(self._shared.get(name, name), []), own:
            case [ReplaceRows()] as followed, []:
                return followed
            case [ReplaceRows() as first], [ReplaceRows() as second] if first.rows == second.rows:
                return [first] if self._equal(first.key, second.key) else own
            case [AddProduct(magnitude=None) as first], [AddProduct() as second] if self._options.ties_factors:
                return [first] if first.scale == second.scale else own
        return own

    def _claim_whole_tensors(self) -> None:
        """Trained biases, saved embeddings and `modules_to_save`."""
        for key in sorted(self._unclaimed):
            name = self._root + _WRAPPER.sub("", key).removeprefix(KEY_PREFIX)
            if name not in self._names or not key.startswith(KEY_PREFIX):
                continue
            step = Replace(self._claim(key, name, self._base.info(name).shape))
            if ".original_module." not in key and self._is_copied(name):
                first: Step = self._copies.setdefault(name, step)
            elif steps := self._steps[self._shared.get(name, name)]:
                first = steps[0]
            else:
                steps.append(first := step)
            if isinstance(first, Replace) and not self._equal(first.key, key):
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
        followed = next((step.rows for step in steps if isinstance(step, ReplaceRows)), ())
        rows = self._options.tokens(module) or followed
        if rows != followed or (rows and key in self._unclaimed):
            steps.append(self._claim_rows(key, name, rows))
        self._check_one_method(name, steps)
        self._own[name] = steps[shared:]

    def _check_one_method(self, name: str, steps: list[Step]) -> None:
        """PEFT nests its wrappers when trained tokens meet another method, and its merge then leaves some in place."""
        kinds = {type(step) for step in steps}
        has_factors = kinds & {AddProduct, AddSingularProduct}
        if ReplaceRows in kinds and (has_factors or {name, self._shared.get(name)} & self._copies.keys()):
            raise self._refusal(
                f"`trainable_token_indices` and `target_modules` or `modules_to_save` both change {name}. "
                "Train the adapter with only one of them on the embedding and the output layer."
            )

    def _claim_factors(self, name: str, module: str) -> AddProduct:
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
        return AddProduct(a, b, self._options.scale(module), magnitude, is_embedding)

    def _claim_singular_factors(self, name: str, module: str, options: AdaLoraConfig) -> AddSingularProduct:
        outputs, inputs, *kernel = self._base.info(name).shape
        if kernel:
            raise self._refusal(f"{name} belongs to a convolution. {MERGE_IN_PEFT}")
        a, b, e = (f"{KEY_PREFIX}{module}.lora_{letter}" for letter in "ABE")
        kept = min(self._held[e].numel(), options.init_r) if e in self._held else options.init_r
        for key, shape in (a, (kept, inputs)), (b, (outputs, kept)), (e, (kept, 1)):
            self._claim(key, name, shape)
        self._unclaimed.discard(f"{KEY_PREFIX}{module}.ranknum")  # It is `init_r`, in a model that was saved whole.
        return AddSingularProduct(a, b, e, options.lora_alpha, options.init_r)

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
        self._steps[name].append(AddBias(key, self._options.scale(module)))

    def _claim_rows(self, key: str, name: str, rows: tuple[int, ...]) -> ReplaceRows:
        count, *width = self._base.info(name).shape
        if max(rows) >= count:
            raise self._refusal(
                f"`trainable_token_indices` has {max(rows)}, but {name} has {count} rows. {_OTHER_BASE}"
            )
        return ReplaceRows(self._claim(key, name, (len(rows), *width), "trainable_token_indices"), rows)

    def _claim(self, key: str, name: str, shape: tuple[int, ...], option: str = "target_modules") -> str:
        if key not in self._unclaimed:
            raise self._refusal(self._lacks(key, option))
        tensor = self._held[key]
        if tensor.shape != shape:
            raise self._refusal(
                f"{key} has shape {tuple(tensor.shape)}, but {CONFIG_NAME} and {name} of {self._base.label} "
                f"call for {shape}. {_OTHER_BASE} If tokens were added to that model, save it with them first."
            )
        if tensor.is_floating_point() != self._base.info(name).dtype.is_floating_point:
            raise self._refusal(f"{key} is stored as {tensor.dtype}. Save the adapter without quantising it.")
        self._unclaimed.remove(key)
        return key

    def _check_tied_factors(self, steps: list[Step]) -> None:
        """PEFT loads both pairs into the same memory, so it would discard one of two that differ."""
        pairs, held = [step for step in steps if isinstance(step, AddProduct)], self._held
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
            return f"no option in {CONFIG_NAME} accounts for {key}. {MERGE_IN_PEFT}"
        return f"{key} has no counterpart in {self._base.label}. {_OTHER_BASE}"

    def _refusal(self, message: str) -> InputError:
        return InputError(f"{self._path}: {message}")
