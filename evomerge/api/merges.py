"""Building one merge."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.writer import check_destination, write_checkpoint
from evomerge.merging.from_files import FileMerge
from evomerge.merging.recipe import Recipe
from evomerge.tensors.device import choose_device


def merge(
    recipe: str | Path | Recipe | Mapping[str, Any], out: str | Path, *, overwrite: bool = False, device: str = "auto"
) -> Path:
    """Build a recipe (a file, a Recipe, or a mapping shaped like the file) and write the model to the folder `out`."""
    if isinstance(recipe, str | Path):
        recipe = Recipe.load(recipe)
    else:
        recipe = (recipe if isinstance(recipe, Recipe) else Recipe.parse(recipe)).located([Path.cwd()])
    out = Path(out)
    planned = FileMerge(recipe, ModelLoader(recipe.base_model), choose_device(device))
    check_destination(out, planned.inputs, overwrite)
    with planned.built() as (merged, _):
        write_checkpoint(merged, out)
    return out
