"""The recipe: which models to merge, by which method, in which sub-module."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from evomerge.checkpoints.layout import MODULE_NAMES
from evomerge.checkpoints.sources import locate
from evomerge.documents import Keys, Mistake, Section, blame, format_yaml, read_yaml
from evomerge.errors import InputError, suggest
from evomerge.evaluation.calibration import Calibration, CalibrationEntry, Manifests
from evomerge.files import find_path, hash_values, write_text
from evomerge.merging.blocks import Block, Level, make_block
from evomerge.strategies.registry import find_strategy

DtypeName = Annotated[
    Literal["float16", "bfloat16", "float32", "float64"],
    BeforeValidator(lambda name: str(name).lower().removeprefix("torch.")),
]

_NO_SLICES = "List whole models under `models`."
_NO_ALIGNMENT = "Remove it: the models must share a vocabulary, and the tokenizer comes from the reference model."


def check_module_name(name: str, *keys: str | int) -> None:
    if name not in MODULE_NAMES:
        raise Mistake(f"unknown module '{name}'. {suggest(name, MODULE_NAMES)}", *keys)


class ModelEntry(Section):
    model: str
    parameters: dict[str, Any] = Field(default_factory=dict)
    calibration: CalibrationEntry | None = None


Models = Annotated[
    list[Annotated[ModelEntry, BeforeValidator(lambda entry: {"model": entry} if isinstance(entry, str) else entry)]],
    Field(min_length=1),
]


class ModuleEntry(Section):
    unsupported: ClassVar[Mapping[str, str]] = {"slices": _NO_SLICES}

    merge_method: str | None = None
    base_model: str | None = None
    parameters: dict[str, Any] = Field(default_factory=dict)
    models: Models


class Teacher(Section):
    model: str
    audio: Manifests
    language: str | None = None
    clips: PositiveInt = 64
    emphasis: Annotated[float, Field(gt=0, le=1e3)] = 1.0

    @property
    def calibration(self) -> Calibration:
        return Calibration(audio=self.audio, language=self.language, clips=self.clips)


class Refit(Section):
    """`refitting.py` has the method."""

    teachers: Annotated[list[Teacher], Field(min_length=1)]
    catch_up: Annotated[float, Field(ge=0, le=1)] = 0.6
    ridge: Annotated[float, Field(ge=1e-4, le=1e9)] = 0.2
    corrections: str | None = None
    """Used if the file is there, and else computed from the teachers' audio."""

    sha256: str | None = None

    def key(self, merge: str, teachers: Sequence[str]) -> str:
        """Given the fingerprints of the models, a hash of all that stored corrections must have been made for."""
        lessons = [(t.clips, t.emphasis, [one.language or t.language for one in t.audio]) for t in self.teachers]
        return hash_values(merge, teachers, lessons, self.catch_up, self.ridge)

    def located(self, folders: Sequence[Path], file: Path | None) -> Self:
        """With absolute paths. The audio is needed only if the corrections are not found."""
        stored = self.corrections and find_path(self.corrections, folders)
        teachers = []
        for index, teacher in enumerate(self.teachers):
            with suppress(InputError) if stored else blame(file, "refit", "teachers", index, "audio"):
                teacher = teacher.model_copy(update={"audio": teacher.calibration.located(folders).audio})
            teachers.append(teacher)
        return self.model_copy(update={"teachers": teachers, "corrections": str(stored.resolve()) if stored else None})


class Recipe(Section):
    """A merge, as `docs/recipe.md` describes it. Make one with `Recipe.load(path)` or `Recipe.parse(mapping)`."""

    unsupported: ClassVar[Mapping[str, str]] = {
        "slices": _NO_SLICES,
        "tokenizer": _NO_ALIGNMENT,
        "tokenizer_source": _NO_ALIGNMENT,
        "chat_template": "Remove it.",
    }

    format: Literal[1] = 1
    merge_method: str | None = None
    base_model: str | None = None
    reference: str | None = None
    dtype: DtypeName | None = None
    out_dtype: DtypeName | None = None
    seed: int = 0
    parameters: dict[str, Any] = Field(default_factory=dict)
    models: Models | None = None
    modules: Annotated[dict[str, ModuleEntry], Field(min_length=1)] | None = None
    refit: Refit | None = None

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a file. Its relative paths are looked for in the working directory, then beside it."""
        path = Path(path)
        return cls.parse(read_yaml(path), path).located([Path.cwd(), path.parent], path)

    def save(self, path: str | Path) -> None:
        write_text(Path(path), format_yaml(self.content()))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.models is None) == (self.modules is None):
            raise Mistake("a recipe needs either `models` or `modules`, and not both.")
        if self.merge_method:
            find_strategy(self.merge_method, ("merge_method",))
        self.blocks()
        return self

    def content(self) -> dict[str, Any]:
        return {"format": self.format, **self.model_dump(exclude_defaults=True)}

    def blocks(self) -> dict[str | None, Block]:
        """What to do in each module. The key None stands for the whole model."""
        parts: dict[str | None, tuple[Keys, ModuleEntry]] = {}
        if self.models:
            parts[None] = (), ModuleEntry(models=self.models)
        for name, module in (self.modules or {}).items():
            check_module_name(name, "modules", name)
            parts[name] = ("modules", name), module

        strategies = {}
        for part, (keys, module) in parts.items():
            if not (method := module.merge_method or self.merge_method):
                raise Mistake("`merge_method` is missing. `evomerge methods` lists them.", *keys)
            strategies[part] = find_strategy(method, (*keys, "merge_method"))
        top = Level((), self.parameters)
        top.check_names(list(strategies.values()))
        return {
            part: make_block(
                strategies[part],
                module.base_model or self.base_model,
                [
                    (entry.model, Level((*keys, "models", index), entry.parameters, entry.calibration))
                    for index, entry in enumerate(module.models)
                ],
                Level(keys, module.parameters),
                top,
            )
            for part, (keys, module) in parts.items()
        }

    def reference_model(self) -> str:
        block = next(iter(self.blocks().values()))
        return self.reference or self.base_model or block.base or block.models[0]

    def with_refit(self, refit: Refit | None) -> Self:
        return self.model_copy(update={"refit": refit})

    def renamed(self, rename: Callable[[str, Keys], str]) -> Self:
        """With each model reference replaced. `rename` also gets the keys under which the reference stands."""
        content = self.content()
        for keys, section in _sections(content).items():
            for key in ("base_model", "reference"):
                if key in section:
                    section[key] = rename(section[key], (*keys, key))
            for index, entry in enumerate(section.get("models", ())):
                entry["model"] = rename(entry["model"], (*keys, "models", index))
        for index, teacher in enumerate(content.get("refit", {}).get("teachers", ())):
            teacher["model"] = rename(teacher["model"], ("refit", "teachers", index))
        return self.parse(content)

    def recalibrated(self, replace: Callable[[str, Calibration, Keys], Calibration | None]) -> Self:
        """With each calibration replaced. `replace` gets its model, itself and its keys."""
        content = self.content()
        for keys, section in _sections(content).items():
            for index, entry in enumerate(section.get("models", ())):
                if "calibration" in entry:
                    place = (*keys, "models", index, "calibration")
                    entry["calibration"] = replace(entry["model"], Calibration.parse(entry["calibration"]), place)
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


def _sections(content: dict[str, Any]) -> dict[Keys, Any]:
    """The mappings that may name models."""
    return {**{("modules", name): module for name, module in content.get("modules", {}).items()}, (): content}
