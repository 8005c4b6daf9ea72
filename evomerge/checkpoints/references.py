"""The ways in which a recipe may name a model. Each becomes `PATH[@REVISION][+ADAPTER[@REVISION]]`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from evomerge.config.documents import Section, lower_keys


class _Revision(Section):
    """A hub model at a revision."""

    path: str
    """A hub id."""

    revision: str | None = None
    """A branch, tag or commit."""


def _join_revision(written: Any) -> Any:
    if not isinstance(written, Mapping):
        return written
    parts = _Revision.model_validate(written)
    return f"{parts.path}@{parts.revision}" if parts.revision else parts.path


_Path = Annotated[str, BeforeValidator(_join_revision, json_schema_input_type=str | _Revision)]


class Lora(Section):
    """An entry that may name an adapter."""

    lora: _Path | None = None
    """An adapter to apply to the model."""


class _Adapted(Lora):
    """A model, with an adapter if it has one."""

    unsupported: ClassVar[Mapping[str, str]] = {
        "override_architecture": "Remove it: tensors are matched by name, and the config is the reference model's."
    }

    model: _Path
    """A folder, a file of weights, a hub id or a registered name."""


def _join_adapter(written: Any) -> Any:
    if not isinstance(written, Mapping):
        return written
    parts = _Adapted.model_validate(written)
    return f"{parts.model}+{parts.lora}" if parts.lora else parts.model


Reference = Annotated[str, BeforeValidator(_join_adapter, json_schema_input_type=str | _Adapted)]


def as_entry(written: Any) -> Any:
    """An entry of a list of models may be a bare reference, or have `lora` beside its `model`."""
    if isinstance(written := lower_keys(written), str | int | float):
        return {"model": written}
    if isinstance(written, Mapping) and "lora" in written:
        rest = {key: value for key, value in written.items() if key != "lora"}
        return {**rest, "model": {"model": written.get("model"), "lora": written["lora"]}}
    return written
