"""The options of `adapter_config.json`: those that decide an adapter's delta, and those that are refused."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)

from evomerge.errors import InputError
from evomerge.files import read_json

MERGE_IN_PEFT = "Merge it with PEFT (`merge_and_unload`, then `save_pretrained`) and name that folder instead."
_CONVERT = (
    "Save the adapter with `save_pretrained(..., path_initial_model_for_weight_conversion=...)`, "
    "or merge it with PEFT and name the merged model instead."
)
_TRAIN_AGAIN = "Train the adapter without this option."

_REFUSED = {
    "alora_invocation_tokens": f"an activated LoRA applies to some tokens only, so it has no delta. {_TRAIN_AGAIN}",
    "arrow_config": "Arrow picks adapters for each token, so it has no delta. Name the adapters that it picks from.",
    "layer_replication": f"it changes the number of layers, so the model no longer fits its base. {_TRAIN_AGAIN}",
    "kasa_config": f"KaSA changes the base weights. {MERGE_IN_PEFT}",
    "use_qalora": f"QA-LoRA's factors fit a quantised base only. {_TRAIN_AGAIN}",
}
"""Any other option that is neither read nor listed below is refused too, with the general remedy."""

_WITHOUT_EFFECT = {
    # Descriptions.
    *("auto_mapping", "base_model_name_or_path", "peft_type", "peft_version", "revision", "task_type"),
    # Training and run time. The biases that `bias` trains are told by their keys.
    *("bias", "inference_mode", "lora_dropout", "merge_weights", "runtime_config"),
    # Details of an initialisation. They stay in the file after a conversion to plain LoRA.
    *("init_lora_weights", "astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    # Details of refused options, which are written even when the option is off.
    *("megatron_core", "qalora_group_size"),
}
_WITHOUT_EFFECT_IN_ADALORA = {
    # The schedule of pruning, and what it kept, which the factors' shapes tell.
    *("target_r", "tinit", "tfinal", "deltaT", "beta1", "beta2", "orth_reg_weight", "total_step", "rank_pattern"),
    # LoRA's options, which PEFT accepts here and does not use.
    *("r", "alpha_pattern", "use_rslora", "lora_bias"),
}
_PLAIN_INITIALISATIONS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_CONVERTIBLE_INITIALISATIONS = ("pissa", "olora", "corda", "astra", "lora_ga")
_EMBEDDING_NAMES = ("embed_tokens", "lm_head")
"""The names by which PEFT decides whether `ensure_weight_tying` has anything to do."""


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(f"({pattern})")
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"'{pattern}' is not a regular expression: {getattr(error, 'msg', error)}") from None
    return pattern


_Pattern = Annotated[str, AfterValidator(_check_pattern)]
_Value = TypeVar("_Value")


class LoraConfig(BaseModel):
    """A LoRA adapter's options. The defaults are PEFT's, because older releases leave the newer options out.

    Methods take a module's name as the adapter spells it, without `base_model.model.`.
    """

    model_config = ConfigDict(frozen=True, extra="ignore")

    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    rank_pattern: dict[_Pattern, PositiveInt] = {}
    alpha_pattern: dict[_Pattern, FiniteFloat] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    fan_in_fan_out: bool = False
    target_modules: Literal["all-linear"] | _Pattern | tuple[str, ...]
    exclude_modules: _Pattern | tuple[str, ...] = ()
    layers_to_transform: int | tuple[int, ...] = ()
    layers_pattern: _Pattern | tuple[_Pattern, ...] = ()
    modules_to_save: tuple[_Pattern, ...] = ()
    trainable_token_indices: tuple[NonNegativeInt, ...] | dict[str, tuple[NonNegativeInt, ...]] = ()
    ensure_weight_tying: bool = False

    def rank(self, module: str) -> int:
        return _override(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _override(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """Whether PEFT gives this module factors."""
        if _selects(self.exclude_modules, module):
            return False
        if any(re.search(rf"(^|\.){saved}($|\.)", module) for saved in self.modules_to_save):
            return False
        if self.target_modules == "all-linear":
            return not re.search(r"(^|\.)(embed_\w+|conv\d|proj_out)$", module)
        if isinstance(self.target_modules, str) or module in self.target_modules:
            return _selects(self.target_modules, module)
        return _selects(self.target_modules, module) and self._in_chosen_layer(module)

    def copies(self, module: str) -> bool:
        """Whether PEFT trains a copy of this module, or of one around it. A copy shares no weight with another."""
        return any(f".{saved}." in f".{module}." for saved in self.modules_to_save)

    def tokens(self, module: str) -> tuple[int, ...]:
        """The rows of this module's weight that are trained on their own."""
        indices = self.trainable_token_indices
        by_module = indices if isinstance(indices, dict) else {"embed_tokens": indices}
        return next((rows for suffix, rows in by_module.items() if _selects((suffix,), module)), ())

    @property
    def ties_copies(self) -> bool:
        """Whether the output layer shares the input embedding's copy."""
        return self.ensure_weight_tying and _names_embedding(self.modules_to_save)

    @property
    def ties_factors(self) -> bool:
        """Whether the output layer shares the input embedding's factors."""
        return self.ensure_weight_tying and not self.ties_copies and _names_embedding(self.target_modules)

    def _in_chosen_layer(self, module: str) -> bool:
        layers, stacks = self.layers_to_transform, self.layers_pattern
        if layers == ():
            return True
        prefixes = [rf"(?:^|\.){stack}" for stack in ((stacks,) if isinstance(stacks, str) else stacks)]
        matches = (re.search(rf"{prefix}\.(?P<layer>\d+)\.", module) for prefix in prefixes or [r"\.[^.]*"])
        match = next(filter(None, matches), None)
        return match is not None and int(match["layer"]) in ((layers,) if isinstance(layers, int) else layers)


class AdaLoraConfig(LoraConfig):
    """The options of AdaLoRA, which prunes E in B·diag(E)·A. Its scale goes by the rank at which training began."""

    init_r: PositiveInt = 12
    lora_alpha: Annotated[FiniteFloat, Field(gt=0)] = 8


def read_lora_config(path: Path) -> LoraConfig:
    """Refuses an adapter whose delta cannot be reproduced."""
    options = read_json(path)
    kind = options.get("peft_type")
    if kind not in ("LORA", "ADALORA"):
        raise InputError(f"{path}: `peft_type` is {json.dumps(kind)}, not LORA or ADALORA. {MERGE_IN_PEFT}")
    schema = AdaLoraConfig if kind == "ADALORA" else LoraConfig
    if kind == "ADALORA":
        options = {option: value for option, value in options.items() if option not in _WITHOUT_EFFECT_IN_ADALORA}
    _check_initialisation(path, options.get("init_lora_weights"))
    for option, value in options.items():
        is_set = value is not False and value not in (None, "", [], {})
        if is_set and option not in schema.model_fields and option not in _WITHOUT_EFFECT:
            reason = _REFUSED.get(option, f"its effect on the weights is not reproduced. {MERGE_IN_PEFT}")
            raise InputError(f"{path}: `{option}` is set, and {reason}")
    try:
        return schema.model_validate({key: value for key, value in options.items() if value not in (None, "")})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"{path}: `{first['loc'][0]}` is not valid ({first['msg']}). Restore the file that PEFT wrote."
        ) from None


def _check_initialisation(path: Path, value: Any) -> None:
    method = str(value).lower()
    if method in _PLAIN_INITIALISATIONS:
        return
    place = f"{path}: `init_lora_weights` is {json.dumps(value)}"
    if method.startswith(_CONVERTIBLE_INITIALISATIONS):
        raise InputError(f"{place}, which changes the base weights. {_CONVERT}")
    raise InputError(f"{place}, whose effect on the base weights is not reproduced. {MERGE_IN_PEFT}")


def _override(patterns: Mapping[str, _Value], module: str, default: _Value) -> _Value:
    """The first pattern that matches the end of the name wins."""
    matches = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(matches, patterns.get(module, default))


def _selects(selection: str | tuple[str, ...], module: str) -> bool:
    """A string is a regular expression for the whole name, and a list holds endings."""
    if isinstance(selection, str):
        return re.fullmatch(selection, module) is not None
    return any(f".{module}".endswith(f".{ending}") for ending in selection)


def _names_embedding(selection: str | tuple[str, ...]) -> bool:
    if isinstance(selection, str):
        return any(re.fullmatch(selection, name) for name in _EMBEDDING_NAMES)
    return any(entry.rpartition(".")[2] in _EMBEDDING_NAMES for entry in selection)
