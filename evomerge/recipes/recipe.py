"""The recipe: which models to merge, by which method, in which sub-module."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from evomerge.calibration.settings import Calibration, Refit, Sha256
from evomerge.checkpoints.layout import WHOLE_MODEL, check_module_name
from evomerge.checkpoints.references import Reference
from evomerge.checkpoints.sources import locate
from evomerge.config.documents import ANY_CASE, FieldError, Keys, Section, blame, format_yaml, lower_keys, read_yaml
from evomerge.files import write_text
from evomerge.recipes.blocks import Block, BlockKey, Level, make_block
from evomerge.recipes.entries import (
    DtypeName,
    MethodName,
    Models,
    ModuleEntry,
    ModuleName,
    Parameters,
    SliceEntry,
    Slices,
    WeightedAdapter,
    with_rank,
)
from evomerge.recipes.references import calibrated_entries, rename_models
from evomerge.recipes.tokenizer import Tokenizer
from evomerge.strategies.registry import find_strategy


class Pins(Section):
    """What the bits of an exported model depend on, beside its recipe."""

    models: dict[str, Sha256] = Field(default_factory=dict)
    """The fingerprint of each model's weights. A model that has others is refused."""

    device: Annotated[Literal["cpu", "cuda"], ANY_CASE] | None = None
    """Where it was built, and is built again unless another device is asked for."""

    scored: Sha256 | None = None
    """The fingerprint of the merge that a search scored. That merge is written even if its weights look odd."""


class Recipe(Section):
    """Which models to merge, and how. Make one with `Recipe.load(path)` or `Recipe.parse(mapping)`."""

    unsupported: ClassVar[Mapping[str, str]] = {"chat_template": "Remove it: the template comes with the tokenizer."}

    format: Literal[1, 2, 3] = 2
    """The version of this format. In 1, `restrain` and `prior` are off, `linear` averages only the models that it
    lists, and an adapter of one name of a tied weight changes both. In 3, which searches write, masks are
    counter-based and adapters stay factored. That is faster, and gives other bits."""

    merge_method: MethodName | None = None
    """`evomerge methods` lists them."""

    base_model: Reference | None = None
    """The origin of task vectors, and slerp's first model."""

    reference: Reference | None = None
    """Supplies the configuration, the tokenizer and whatever is not merged. By default the base."""

    dtype: DtypeName | None = None
    """What the inputs are rounded to."""

    out_dtype: DtypeName | None = None
    """Of the result. By default `dtype`, else the widest that the inputs have."""

    seed: int = 0
    """For random masks."""

    parameters: Parameters = Field(default_factory=dict)
    """For all models and modules."""

    models: Models | None = None
    """The models to merge whole."""

    slices: Slices | None = None
    """Ranges of layers, in the order of the output."""

    modules: Annotated[dict[ModuleName, ModuleEntry], Field(min_length=1), BeforeValidator(lower_keys)] | None = None
    """A merge for each part of the model. The most specific entry wins."""

    tokenizer: Tokenizer | None = None
    """Aligns vocabularies by token."""

    tokenizer_source: Reference | None = None
    """Short for `tokenizer: {source: ...}`: union, base or a model."""

    language: Annotated[str, Field(min_length=1)] | None = None
    """That a Whisper's output forces, or `auto` for none. By default the one that all the parents force."""

    match_layers: Annotated[Literal["proportional", "similarity"], ANY_CASE] | None = None
    """How layers are paired in models of different depths."""

    pad_widths: bool = False
    """Whether narrower models are padded to the widest."""

    refit: Refit | None = None
    """Corrects the merge on its parents' audio."""

    refitted_at: "Recipe | None" = None
    """Another merge of the same models, for which the corrections are computed. They are then added to this one."""

    adapter: Annotated[
        WeightedAdapter | None, BeforeValidator(with_rank, json_schema_input_type=int | WeightedAdapter | None)
    ] = None
    """Makes it the base with one LoRA adapter, and writes that adapter."""

    pins: Pins | None = None
    """Written with an export, so that the recipe gives that model or none."""

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a file. Its relative paths are looked for in the working directory, then beside it."""
        path = Path(path)
        return cls.parse(read_yaml(path), path).located([Path.cwd(), path.parent], path)

    def save(self, path: str | Path) -> None:
        write_text(Path(path), format_yaml(self.content()))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [self.models, self.slices, self.modules].count(None) != 2:
            raise FieldError("a recipe needs one of `models`, `slices` and `modules`, and only one.")
        if self.tokenizer and self.tokenizer_source:
            raise FieldError("`tokenizer` says this already. Remove one of the two.", "tokenizer_source")
        if self.merge_method:
            find_strategy(self.merge_method, ("merge_method",))
        if self.refitted_at and not self.refit:
            raise FieldError("there is no `refit` to compute there. Add one, or remove this.", "refitted_at")
        inner = self.refitted_at
        if inner and (inner.refit or inner.adapter or inner.pins or inner.reshaping):
            raise FieldError(
                "it must be a plain merge. Keep `refit`, `adapter` and `pins` at the top level.", "refitted_at"
            )
        if self.adapter and not self.base_model:
            raise FieldError("an adapter applies to a base. Name that as `base_model`.", "adapter")
        if self.refit and self.refit.rank and not self.base_model:
            raise FieldError("it limits the change from a base. Name that as `base_model`.", "refit", "rank")
        self.weighting()
        if self.is_fitted:
            # The engine allows `tokenizer_source` for CTC heads, whose inputs do not depend on their rows.
            keys = [key for key in self.reshaping if self.refit or key != "tokenizer_source"]
            if keys:
                raise FieldError(
                    f"calibration and `refit` need models of one shape, so they cannot go with `{keys[0]}`."
                )
        return self

    @property
    def is_fitted(self) -> bool:
        """Whether it has calibration or a refit. Making the blocks checks them too."""
        return any(any(block.calibrations) for block in self.blocks().values()) or self.refit is not None

    @property
    def vocabulary(self) -> Tokenizer | None:
        """Under either of its keys."""
        return Tokenizer(source=self.tokenizer_source) if self.tokenizer_source else self.tokenizer

    @property
    def reshaping(self) -> list[str]:
        """The keys by which it lets the output differ in shape from its models."""
        keys = [key for key in ("match_layers", "pad_widths", "tokenizer", "tokenizer_source") if getattr(self, key)]
        is_sliced = self.slices or any(module.slices for module in (self.modules or {}).values())
        return [*keys, "slices"] if is_sliced else keys

    def content(self) -> dict[str, Any]:
        return {"format": self.format, **self.model_dump(exclude_defaults=True)}

    def blocks(self) -> dict[BlockKey, Block]:
        """What to do in each module, or in each of its slices. The module None is the whole model."""
        parts = self._parts()
        strategies = {}
        for part, (keys, module) in parts.items():
            if not (method := module.merge_method or self.merge_method):
                raise FieldError("`merge_method` is missing. `evomerge methods` lists them.", *keys)
            strategies[part] = find_strategy(method, (*keys, "merge_method"))
        top = Level((), self.parameters)
        top.check_names(list(strategies.values()))

        blocks: dict[BlockKey, Block] = {}
        for part, (keys, module) in parts.items():
            base = module.base_model or self.base_model
            level = Level(keys, module.parameters)
            if module.models:
                entries = [
                    (entry.model, Level((*keys, "models", index), entry.parameters, entry.calibration))
                    for index, entry in enumerate(module.models)
                ]
                blocks[part] = make_block(strategies[part], part, base, entries, [level], top, self.format)
            for number, piece in enumerate(module.slices or ()):
                own = Level((*keys, "slices", number), piece.parameters)
                entries = self._sources(piece, own.keys)
                blocks[part, number] = make_block(
                    strategies[part], part, piece.base_model or base, entries, [own, level], top, self.format
                )
        return blocks

    def weighting(self) -> Block | None:
        """The regmean whose statistics weight its adapter, if that lists models."""
        if not (self.adapter and self.adapter.models):
            return None
        entries = [
            (entry.model, Level(("adapter", "models", index), entry.parameters, entry.calibration))
            for index, entry in enumerate(self.adapter.models)
        ]
        levels = [Level(("adapter",), {})], Level((), {})
        return make_block(find_strategy("regmean"), None, self.base_model, entries, *levels, self.format)

    def _parts(self) -> dict[str | None, tuple[Keys, ModuleEntry]]:
        """The keys and the entry of each module."""
        if not self.modules:
            return {None: ((), ModuleEntry(models=self.models, slices=self.slices))}
        for name, module in self.modules.items():
            check_module_name(name, "modules", name)
            if module.slices and name not in (WHOLE_MODEL, "encoder", "decoder"):
                raise FieldError(
                    "slices are whole layers. Move them to `encoder` or `decoder`.", "modules", name, "slices"
                )
        return {None if name == WHOLE_MODEL else name: (("modules", name), one) for name, one in self.modules.items()}

    def _sources(self, piece: SliceEntry, keys: Keys) -> list[tuple[str, Level]]:
        if not self.match_layers and len({len(source.layers) for source in piece.sources}) > 1:
            raise FieldError("their ranges differ in length. Make them equal, or add `match_layers`.", *keys, "sources")
        return [
            (source.model, Level((*keys, "sources", index), source.parameters, layers=source.layers))
            for index, source in enumerate(piece.sources)
        ]

    def reference_model(self) -> str:
        block = next(iter(self.blocks().values()))
        return self.reference or self.base_model or block.base or block.models[0]

    def with_refit(self, refit: Refit | None) -> Self:
        return self.model_copy(update={"refit": refit, "refitted_at": refit and self.refitted_at})

    def to_correct(self) -> "Recipe":
        """The merge for which its refit computes corrections."""
        assert self.refit
        return (self.refitted_at or self.plain()).with_refit(self.refit.model_copy(update={"corrections": None}))

    def plain(self) -> Self:
        """The merge as its methods give it."""
        return self.model_copy(update={"refit": None, "refitted_at": None, "adapter": None, "pins": None})

    def with_adapter(self, adapter: WeightedAdapter | None) -> Self:
        return self.parse({**self.content(), "adapter": adapter})

    def uncalibrated(self) -> Self:
        return self.recalibrated(lambda *_: None)

    def renamed(self, rename: Callable[[str, Keys], str]) -> Self:
        """With each model reference replaced. `rename` also gets the keys under which the reference stands."""
        content = self.content()
        rename_models(content, rename)
        return self.parse(content)

    def recalibrated(self, replace: Callable[[str, Calibration, Keys], Calibration | None]) -> Self:
        """With each calibration replaced. `replace` gets its model, itself and its keys."""
        content = self.content()
        for entry, keys in calibrated_entries(content):
            entry["calibration"] = replace(entry["model"], Calibration.parse(entry["calibration"]), keys)
        return self.parse(content)

    def located(self, folders: Sequence[Path], file: Path | None = None) -> Self:
        def find(reference: str, keys: Keys) -> str:
            with blame(file, *keys):
                return locate(reference, folders)

        def find_calibration(_: str, calibration: Calibration, keys: Keys) -> Calibration:
            with blame(file, *keys):
                return calibration.located(folders)

        found = self.renamed(find).recalibrated(find_calibration)
        return found.with_refit(found.refit and found.refit.located(folders, file))
