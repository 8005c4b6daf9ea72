"""The entries of a recipe: models, slices and modules."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from evomerge.calibration.settings import CalibrationEntry
from evomerge.checkpoints.layout import WHOLE_MODEL, module_names
from evomerge.checkpoints.references import Lora, Reference, as_entry
from evomerge.config.documents import FieldError, Section, lower_keys
from evomerge.config.schemas import Described, choice
from evomerge.limits import ADAPTER_RANK, LAYERS
from evomerge.recipes.schema import method_meanings, parameters_schema
from evomerge.strategies.registry import all_strategies

_Dtype = Literal["float16", "bfloat16", "float32", "float64"]
DtypeName = Annotated[
    _Dtype,
    BeforeValidator(lambda name: str(name).lower().removeprefix("torch.")),
    Described(lambda: choice(get_args(_Dtype), prefix=r"(torch\.)?")),
]
MethodName = Annotated[str, Described(lambda: choice(method_meanings()))]


def _lower_parameters(written: object) -> object:
    if not isinstance(written, Mapping) or lower_keys(written) == written:
        return written
    # A plug-in's own may have capitals.
    return lower_keys(written, but={parameter.name for method in all_strategies() for parameter in method.parameters})


Parameters = Annotated[dict[str, Any], BeforeValidator(_lower_parameters), Described(parameters_schema)]
ModuleName = Annotated[str, Described(lambda: {"type": "string", **choice([*module_names(), WHOLE_MODEL])})]


class ModelEntry(Section):
    """A model in a recipe's list, with its own parameters."""

    model: Reference
    """A folder, a file of weights, a hub id, a registered name, or BASE+ADAPTER."""

    parameters: Parameters = Field(default_factory=dict)
    """For this model alone."""

    calibration: CalibrationEntry | None = None
    """Its own audio, or stored statistics, for regmean."""


class _WrittenModel(ModelEntry, Lora):
    """For the schema: a model's entry that may name an adapter as `lora`."""


_Model = Annotated[ModelEntry, BeforeValidator(as_entry, json_schema_input_type=str | _WrittenModel)]
Models = Annotated[list[_Model], Field(min_length=1)]


class Adapter(Section):
    """That a merge is the base with one LoRA adapter."""

    rank: Annotated[int, Field(ge=1, le=ADAPTER_RANK)] | None = None
    """At most. By default the sum of the merged adapters' ranks, and at least 32."""


class WeightedAdapter(Adapter):
    """That a merge is the base with one LoRA adapter, and how its change is truncated to that."""

    models: Models | None = None
    """Listed as for regmean. Their `calibration` says which inputs count. By default the merge's own."""


def with_rank(written: object) -> object:
    return {"rank": written} if isinstance(written, int | str) and not isinstance(written, bool) else written


class SourceEntry(Section):
    """A range of one model's layers in a slice."""

    model: Reference
    """A folder, a file of weights, a hub id, a registered name, or BASE+ADAPTER."""

    layer_range: list[int]
    """[FIRST, END], such as [0, 4] for the layers 0 to 3."""

    parameters: Parameters = Field(default_factory=dict)
    """For this source alone."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.layer_range) != 2 or not 0 <= self.layer_range[0] < self.layer_range[1] < 2**16:
            raise FieldError(
                f"write [FIRST, END], such as [0, 4] for the layers 0 to 3, not {self.layer_range}.", "layer_range"
            )
        return self

    @property
    def layers(self) -> range:
        return range(*self.layer_range)


class _WrittenSource(SourceEntry, Lora):
    """For the schema: a source that may name an adapter as `lora`."""


_Source = Annotated[SourceEntry, BeforeValidator(as_entry, json_schema_input_type=_WrittenSource)]


class SliceEntry(Section):
    """A run of the output's layers, merged from its sources."""

    sources: Annotated[list[_Source], Field(min_length=1)]
    """The layers that are merged into this slice."""

    base_model: Reference | None = None
    """In place of the module's or the recipe's."""

    parameters: Parameters = Field(default_factory=dict)
    """For all sources of this slice."""

    residual_weight: float | None = None
    """mergekit accepts it, and does nothing with it."""


def _check_depth(slices: list[SliceEntry]) -> list[SliceEntry]:
    if (depth := sum(len(piece.sources[0].layers) for piece in slices)) > LAYERS:
        raise FieldError(f"they make {depth:,} layers, and the limit is {LAYERS:,}. Shorten them.")
    return slices


Slices = Annotated[list[SliceEntry], Field(min_length=1), AfterValidator(_check_depth)]


class ModuleEntry(Section):
    """The merge of one part of the model, such as its encoder."""

    merge_method: MethodName | None = None
    """In place of the recipe's."""

    base_model: Reference | None = None
    """In place of the recipe's."""

    parameters: Parameters = Field(default_factory=dict)
    """For all models of this module."""

    models: Models | None = None
    """The models to merge in this module."""

    slices: Slices | None = None
    """Ranges of layers, in the order of the output."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.models is None) == (self.slices is None):
            raise FieldError("a module needs either `models` or `slices`, and not both.")
        return self
