"""Where a merge came from: its recipe, its parents' hashes and the libraries' versions."""

import platform
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from itertools import count
from typing import Any

from evomerge.calibration.settings import Calibration
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.private import last_name, public_name
from evomerge.config.documents import Keys
from evomerge.files import hash_file
from evomerge.recipes.recipe import Recipe
from evomerge.recipes.references import calibrated_entries, model_names
from evomerge.recipes.tokenizer import KEYWORDS
from evomerge.speech.source import DataSource

_FORMAT = 1
_LIBRARIES = ("evomerge", "torch", "numpy", "numba", "safetensors", "gguf", "transformers")


def named_models(recipe: Recipe) -> list[str]:
    """Every model that a recipe names, the reference model first."""
    return list(dict.fromkeys([recipe.reference_model(), *model_names(recipe.content())]))


def with_pins(recipe: Recipe, pinned: Recipe) -> Recipe:
    """The recipe with the hashes of `pinned`, but not its paths, which may be those of temporary files."""
    pins = {
        keys: {key: entry["calibration"].get(key) for key in ("sha256", "directions")}
        for entry, keys in calibrated_entries(pinned.content())
    }
    recipe = recipe.recalibrated(lambda _, given, keys: given.model_copy(update=pins[keys]))
    if recipe.refit and pinned.refit:
        return recipe.with_refit(recipe.refit.model_copy(update={"sha256": pinned.refit.sha256}))
    return recipe


def public_names(recipe: Recipe) -> dict[str, str]:
    """What an export calls each model of a located recipe. No two get the same name."""
    names: dict[str, str] = {}
    for model in named_models(recipe):
        names[model] = _free(public_name(model), [*names.values(), *(KEYWORDS if recipe.vocabulary else ())])
    return names


def public_recipe(recipe: Recipe) -> Recipe:
    """Without paths, and with nothing of its audio but the languages."""

    def audio(sources: Sequence[DataSource] | None) -> list[DataSource] | None:
        return [DataSource(path="AUDIO", language=source.language) for source in sources] if sources else None

    def calibration(_: str, given: Calibration, __: Keys) -> Calibration:
        statistics = given.statistics and statistics_name(given.sha256)
        return given.model_copy(update={"audio": audio(given.audio), "statistics": statistics})

    names = public_names(recipe)
    recipe = recipe.renamed(lambda model, _: names[model]).recalibrated(calibration)
    if not recipe.refit:
        return recipe
    teachers = [teacher.model_copy(update={"audio": audio(teacher.audio)}) for teacher in recipe.refit.teachers]
    corrections = recipe.refit.corrections and statistics_name(recipe.refit.sha256)
    return recipe.with_refit(recipe.refit.model_copy(update={"teachers": teachers, "corrections": corrections}))


def statistics_name(sha256: str | None) -> str:
    """Where `export --statistics` puts statistics or corrections."""
    return f"statistics/{(sha256 or 'unpinned')[:16]}.safetensors"


def _free(name: str, taken: Collection[str]) -> str:
    numbered = (f"{name}-{number}" for number in count(2))
    return next(one for one in numbered if one not in taken) if name in taken else name


@contextmanager
def provenance(
    recipe: Recipe, parents: Mapping[str, Checkpoint], device: str
) -> Iterator[Callable[[], dict[str, Any]]]:
    """Hashes the parents on a thread while the block runs. Yields a function that waits for the result."""
    names = public_names(recipe)
    plugins = {b.strategy.name: b.strategy.version for b in recipe.blocks().values() if b.strategy.version}
    pool = ThreadPoolExecutor(1)
    files = dict.fromkeys(file for parent in parents.values() for file in parent.files)
    # The merge hashes them too, from the first. Large files' hashes are remembered, so the two share the work.
    hashes = {file: pool.submit(hash_file, file) for file in reversed(files)}

    def describe(name: str, parent: Checkpoint) -> dict[str, Any]:
        own: dict[str, str] = {}
        for file in dict.fromkeys(parent.files):
            own[_free(last_name(file.name), own)] = hashes[file].result()
        return {"name": names[name], "fingerprint": parent.fingerprint, "files": own}

    try:
        yield lambda: {
            "format": _FORMAT,
            "recipe": public_recipe(recipe).content(),
            "device": device,
            "parents": [describe(name, parent) for name, parent in parents.items()],
            **({"plugins": plugins} if plugins else {}),
            "versions": {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
        }
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
