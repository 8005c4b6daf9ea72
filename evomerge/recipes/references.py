"""Where the content of a recipe names models and calibration. Their order here is that of a merge's record."""

from collections.abc import Callable, Iterator
from typing import Any

from evomerge.config.documents import Keys
from evomerge.recipes.tokenizer import KEYWORDS

Content = dict[str, Any]


def model_names(content: Content) -> list[str]:
    return [*(holder[key] for holder, key, _ in _model_references(content)), *content.get("pins", {}).get("models", ())]


def rename_models(content: Content, rename: Callable[[str, Keys], str]) -> None:
    for holder, key, keys in _model_references(content):
        holder[key] = rename(holder[key], keys)
    if pinned := content.get("pins", {}).get("models"):
        content["pins"]["models"] = {rename(model, ("pins", "models", model)): pin for model, pin in pinned.items()}


def calibrated_entries(content: Content) -> Iterator[tuple[Content, Keys]]:
    """Each entry of a model that has a calibration, and the keys of that calibration."""
    for keys, section in _sections(content):
        for index, entry in enumerate(section.get("models", ())):
            if "calibration" in entry:
                yield entry, (*keys, "models", index, "calibration")


def _model_references(content: Content) -> Iterator[tuple[Content, str, Keys]]:
    """The mapping that holds each, its key there, and the keys at which an error points."""
    for keys, section in _sections(content):
        yield from ((section, key, (*keys, key)) for key in ("base_model", "reference") if key in section)
        for key in ("models", "sources"):
            yield from ((entry, "model", (*keys, key, index)) for index, entry in enumerate(section.get(key, ())))
    tokenizer = content.get("tokenizer", {})
    for holder, place in ((content, ("tokenizer_source",)), (tokenizer, ("tokenizer", "source"))):
        if holder.get(place[-1]) not in (None, *KEYWORDS):
            yield holder, place[-1], place
    for token, entry in tokenizer.get("tokens", {}).items():
        if "model" in entry.get("source", {}):
            yield entry["source"], "model", ("tokenizer", "tokens", token, "source")
    for index, teacher in enumerate(content.get("refit", {}).get("teachers", ())):
        yield teacher, "model", ("refit", "teachers", index)


def _sections(content: Content) -> list[tuple[Keys, Content]]:
    """The slices, the modules, the recipe itself, the same of the merge at which it is refitted, and its adapter."""
    parts: list[tuple[Keys, Content]] = [(("modules", name), one) for name, one in content.get("modules", {}).items()]
    parts.append(((), content))
    slices = [((*keys, "slices", n), one) for keys, part in parts for n, one in enumerate(part.get("slices", ()))]
    inner = _sections(content["refitted_at"]) if "refitted_at" in content else []
    adapter: list[tuple[Keys, Content]] = [(("adapter",), content["adapter"])] if "adapter" in content else []
    return [*slices, *parts, *((("refitted_at", *keys), section) for keys, section in inner), *adapter]
