"""Registered models, and task vectors."""

from collections.abc import Sequence
from pathlib import Path

from evomerge.checkpoints.deltas.task_vector import write_task_vector
from evomerge.checkpoints.destination import Destination
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.sources import locate
from evomerge.checkpoints.writer import check_destination
from evomerge.errors import InputError
from evomerge.merging.compatibility import ModelCompatibilityAnalyzer
from evomerge.store.model_registry import ModelRegistry, RegisteredModel


def save_task_vector(model: str | Path, out: str | Path, *, base: str | Path, overwrite: bool = False) -> Path:
    """Write `model` minus `base` to the .safetensors file `out`, which can then stand for the model."""
    out = Path(out)
    if out.suffix.lower() != ".safetensors":
        raise InputError(f"{out}: a task vector is one file. End its name in .safetensors.")
    base = locate(str(base), [Path.cwd()])
    load = ModelLoader(base)
    origin = load(base)
    tuned = load(str(model))
    _ = origin.tensors, tuned.tensors  # An unreadable file is not a misfit.
    try:
        ModelCompatibilityAnalyzer().check(origin, [tuned])
    except InputError as error:
        finding = str(error).partition(". ")[0]  # The remedies are those of a recipe.
        raise InputError(f"{finding}. As --base, name the model that it was trained from.") from None
    check_destination(Destination(out), [*origin.files, *tuned.files], overwrite)
    write_task_vector(tuned, origin, base, out)
    return out


def add_model(
    name: str,
    model: str | Path,
    *,
    parents: str | Path | Sequence[str | Path] = (),
    note: str = "",
    overwrite: bool = False,
) -> RegisteredModel:
    """Give a model a name for recipes and studies. `parents` adds to the lineage that its own files record."""
    listed = [parents] if isinstance(parents, str | Path) else parents
    return ModelRegistry().add(name, str(model), list(map(str, listed)), note, overwrite)


def list_models() -> list[RegisteredModel]:
    return ModelRegistry().models()


def find_model(name: str) -> RegisteredModel:
    return ModelRegistry().find(name)


def remove_model(name: str) -> None:
    """Forget a name. The model's files stay."""
    ModelRegistry().remove(name)
