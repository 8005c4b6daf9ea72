"""Where a merge came from: its recipe, its parents' hashes and the libraries' versions."""

import platform
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.documents import Keys
from evomerge.evaluation.calibration import Calibration
from evomerge.files import hash_file
from evomerge.merging.recipe import Recipe

_FORMAT = 1
_LIBRARIES = ("evomerge", "torch", "numpy", "numba", "safetensors", "gguf", "transformers")


def named_models(recipe: Recipe) -> list[str]:
    """Every model that a recipe names, the reference model first."""
    names = {recipe.reference_model(): ""}
    recipe.renamed(lambda name, _: names.setdefault(name, "") or name)
    return list(names)


def with_pins(recipe: Recipe, pinned: Recipe) -> Recipe:
    """The recipe with the hashes of `pinned`, but not its paths, which may be those of temporary files."""
    pins: dict[Keys, Calibration] = {}
    pinned.recalibrated(lambda _, calibration, keys: pins.setdefault(keys, calibration))
    recipe = recipe.recalibrated(lambda _, given, keys: given.model_copy(update={"sha256": pins[keys].sha256}))
    if recipe.refit and pinned.refit:
        return recipe.with_refit(recipe.refit.model_copy(update={"sha256": pinned.refit.sha256}))
    return recipe


@contextmanager
def provenance(recipe: Recipe, parents: Mapping[str, Checkpoint]) -> Iterator[Callable[[], dict[str, Any]]]:
    """Hashes the parents on a thread while the block runs. Yields a function that waits for the result."""
    plugins = {b.strategy.name: b.strategy.version for b in recipe.blocks().values() if b.strategy.version}
    pool = ThreadPoolExecutor(1)
    files = dict.fromkeys(file for parent in parents.values() for file in parent.files)
    # The merge hashes them too, from the first. Large files' hashes are remembered, so the two share the work.
    hashes = {file: pool.submit(hash_file, file) for file in reversed(files)}

    def describe(name: str, parent: Checkpoint) -> dict[str, Any]:
        short = [file.name for file in parent.files]
        own = {file.name if short.count(file.name) == 1 else str(file): hashes[file].result() for file in parent.files}
        return {"name": name, "fingerprint": parent.fingerprint, "files": own}

    try:
        yield lambda: {
            "format": _FORMAT,
            "recipe": recipe.content(),
            "parents": [describe(name, parent) for name, parent in parents.items()],
            **({"plugins": plugins} if plugins else {}),
            "versions": {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
        }
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
