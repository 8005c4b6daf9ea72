"""Giving the reference's CTC head to the models of a recipe that have none, or whose own has no part in the merge."""

from collections.abc import Mapping

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.ctc import (
    Reheaded,
    find_adapter,
    has_head,
    head_layers,
    is_headless,
    languages,
    same_rows,
)
from evomerge.errors import InputError
from evomerge.merging.blocks import Block, BlockKey
from evomerge.merging.recipe import Recipe


def in_language_of(model: Checkpoint, reference: Checkpoint) -> Checkpoint:
    """An MMS model with its adapter for the reference's language, if it has one that spells alike."""
    if not head_layers(model)[1]:
        return model
    (own, known), (wanted, vocabularies) = languages(model.companions()), languages(reference.companions())
    if wanted and own != wanted and known.get(wanted) == vocabularies.get(wanted):
        adapter = find_adapter(model, wanted)
        return Reheaded(model, adapter, reference) if adapter else model
    return model


class HeadFitter:
    """Keeps its views, so that what the engine has learnt of them serves the next recipe."""

    def __init__(self) -> None:
        self._fitted: dict[tuple[Checkpoint, Checkpoint, str], Checkpoint] = {}

    def fit(
        self, recipe: Recipe, blocks: Mapping[BlockKey, Block], models: Mapping[str, Checkpoint]
    ) -> dict[str, Checkpoint]:
        """`models`, the first of which is the reference, with views in the place of those that change."""
        reference = next(iter(models.values()))
        if is_headless(reference) and (owner := next(filter(has_head, models.values()), None)):
            raise InputError(
                f"{reference.label} has no CTC head, so the merge would have none. "
                f"Name the model whose head and vocabulary it is to have, as in `reference: {owner.label}`."
            )
        if not has_head(reference):
            return dict(models)
        covering = [block for block in blocks.values() if block.module == ("ctc" if "ctc" in blocks else None)]
        roles = {models[block.base]: "origin" for block in covering if block.base}
        roles |= {models[name]: "merged" for block in covering for name in block.models}
        fitted = {}
        for name, model in models.items():
            key = model, reference, "aligned" if recipe.vocabulary else roles.get(model, "spare")
            if key not in self._fitted:
                self._fitted[key] = _fitted(*key)
            fitted[name] = self._fitted[key]
        return fitted


def _fitted(model: Checkpoint, reference: Checkpoint, role: str) -> Checkpoint:
    """Where the origin has no head like theirs, the models' task vectors are taken from the reference's."""
    if model is reference or model.config.get("model_type") not in (None, reference.config["model_type"]):
        return model
    if role == "spare" or is_headless(model):
        return Reheaded(model, reference, reference)
    model = in_language_of(model, reference)
    if not model.config or role == "aligned":
        return model
    if same_rows(model, reference) and head_layers(model) == head_layers(reference):
        return model
    if role == "origin":
        return Reheaded(model, reference, reference)
    remedy = "To keep the reference's head, list the models under `modules: {encoder: ...}`."
    if head_layers(model) != head_layers(reference):
        raise InputError(f"{model.label} has other adapter layers than {reference.label}. {remedy}")
    raise InputError(
        f"{model.label} has another vocabulary than {reference.label}, so the rows of their CTC heads mean other "
        f"letters. To align the rows by token, add `tokenizer: {{source: union}}` to the recipe. {remedy}"
    )
