"""A recipe's `tokenizer`: whose vocabulary the output has, and where missing rows come from."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

from evomerge.checkpoints.references import Reference
from evomerge.config.documents import FieldError, Section

KEYWORDS = ("union", "base")
"""Values of `source` that name no model."""


class RowSource(Section):
    """Where the embedding of a token comes from."""

    kind: Literal["model_token", "zero"] | None = None
    """The row of another token of a model, or zeros."""

    model: Reference | None = None
    """The model that has the row."""

    token: str | None = None
    """The token whose row is taken."""

    token_id: NonNegativeInt | None = None
    """In place of `token`, its id."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        chosen = (self.token is not None) + (self.token_id is not None)
        if (bool(self.model), chosen) != {"zero": (False, 0), "model_token": (True, 1), None: (True, 0)}[self.kind]:
            raise FieldError(
                "write a model, {kind: zero}, or {kind: model_token, model: MODEL, token or token_id: ...}."
            )
        return self


def _as_source(written: Any) -> Any:
    is_model = isinstance(written, str) or (isinstance(written, Mapping) and "lora" in written)
    return {"model": written} if is_model else written


_Source = Annotated[RowSource, BeforeValidator(_as_source, json_schema_input_type=Reference | RowSource)]


class TokenEntry(Section):
    """What a recipe says of one token."""

    source: _Source | None = None
    """Supplies the row to the models that lack the token."""

    force: bool = False
    """Whether all the models get that row."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.force and not self.source:
            raise FieldError("`force` needs a `source` whose row is to be forced. Add one.")
        return self


_Token = Annotated[TokenEntry, BeforeValidator(lambda entry: entry or {}, json_schema_input_type=TokenEntry | None)]


class Tokenizer(Section):
    """The vocabulary of a merge whose models have different ones."""

    source: Reference = "union"
    """Whose vocabulary the output has: union, base or a model."""

    tokens: dict[str, _Token] = Field(default_factory=dict)
    """Tokens to add, or whose rows to choose."""

    pad_to_multiple_of: Annotated[int, Field(gt=0, le=2**16)] | None = None
    """Adds rows without tokens."""

    def host(self, base: str | None) -> str | None:
        """The model that `source` names, if it names one."""
        return {"union": None, "base": base}.get(self.source, self.source)

    def models(self, base: str | None) -> list[str]:
        lenders = [entry.source.model for entry in self.tokens.values() if entry.source]
        return [model for model in (self.host(base), *lenders) if model]
