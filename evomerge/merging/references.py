"""The ways in which a recipe may name a model. Each becomes `PATH[@REVISION][+ADAPTER[@REVISION]]`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from evomerge.documents import Section


class _Revision(Section):
    path: str
    revision: str | None = None


def _join_revision(written: Any) -> Any:
    if not isinstance(written, Mapping):
        return written
    parts = _Revision.model_validate(written)
    return f"{parts.path}@{parts.revision}" if parts.revision else parts.path


_Path = Annotated[str, BeforeValidator(_join_revision)]


class _Adapted(Section):
    unsupported: ClassVar[Mapping[str, str]] = {
        "override_architecture": "Remove it: tensors are matched by name, and the config is the reference model's."
    }

    model: _Path
    lora: _Path | None = None


def _join_adapter(written: Any) -> Any:
    if not isinstance(written, Mapping):
        return written
    parts = _Adapted.model_validate(written)
    return f"{parts.model}+{parts.lora}" if parts.lora else parts.model


Reference = Annotated[str, BeforeValidator(_join_adapter)]


def as_entry(written: Any) -> Any:
    """An entry of a list of models may be a bare reference, or have `lora` beside its `model`."""
    if isinstance(written, str):
        return {"model": written}
    if isinstance(written, Mapping) and "lora" in written:
        rest = {key: value for key, value in written.items() if key != "lora"}
        return {**rest, "model": {"model": written.get("model"), "lora": written["lora"]}}
    return written
