"""Making the CTC heads of a recipe's models fit the reference's: by their letters, or by putting it in their place."""

from collections.abc import Callable, Mapping

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.ctc import Reheaded, alphabet, has_head, head_adapters, head_tokens, is_headless, same_rows
from evomerge.checkpoints.head_rows import keeps_rows_of, of_one_run, with_vocabulary_of
from evomerge.checkpoints.views import View
from evomerge.errors import InputError
from evomerge.merging.alignment.tokens import align_by_token
from evomerge.recipes.blocks import Block, BlockKey
from evomerge.recipes.recipe import Recipe
from evomerge.recipes.tokenizer import Tokenizer


class HeadFitter:
    """Fits CTC heads to the reference's. It keeps its views, so that what is cached of them serves the next recipe."""

    def __init__(self) -> None:
        self._fitted: dict[tuple[Checkpoint, Checkpoint, str], Checkpoint] = {}
        self._with_vocabularies: dict[tuple[Checkpoint, Checkpoint, Checkpoint | None], Checkpoint | None] = {}

    def fit(
        self,
        recipe: Recipe,
        blocks: Mapping[BlockKey, Block],
        models: Mapping[str, Checkpoint],
        resolve: Callable[[str], Checkpoint],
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
        # Without a base, a reference that is not merged is named as the model that the others were tuned from.
        base = resolve(recipe.base_model) if recipe.base_model else None if reference in roles else reference
        # A lone head meets no other rows, and a reference with no vocabulary gives it no wrong letters.
        is_lone = len(roles) == 1 and not (recipe.vocabulary or head_tokens(reference))
        fitted = {}
        for name, model in models.items():
            role = roles.get(model, "spare")
            if recipe.vocabulary or not (role == "spare" or is_lone):
                labelled = self._with_vocabulary(model, reference, base)
                if labelled is None and role == "merged":
                    raise _unknown_rows(model, reference)
                role = "spare" if labelled is None else "aligned" if recipe.vocabulary else role
                model = labelled or model
            key = model, reference, role
            if key not in self._fitted:
                self._fitted[key] = _fitted(*key)
            fitted[name] = self._fitted[key]
        return fitted

    def _with_vocabulary(self, model: Checkpoint, reference: Checkpoint, base: Checkpoint | None) -> Checkpoint | None:
        key = model, reference, base
        if key not in self._with_vocabularies:
            self._with_vocabularies[key] = _with_vocabulary(*key)
        return self._with_vocabularies[key]


def _with_vocabulary(model: Checkpoint, reference: Checkpoint, base: Checkpoint | None) -> Checkpoint | None:
    """With the tokenizer that its head is known to have. None if nothing tells how its rows go with the reference's.

    Heads of one size prove nothing: the usual training scripts number the letters anew in each run.
    """
    if model is reference or (model.config and not has_head(model)) or of_one_run(model, reference):
        return model
    if head_tokens(model) and head_tokens(reference):
        return model
    if base is None or is_headless(base) or not keeps_rows_of(model, base):
        return None
    if head_tokens(base) and head_tokens(reference):
        if model.config:
            return with_vocabulary_of(model, base)
        return model if same_rows(base, reference) else None
    return model if keeps_rows_of(reference, base) else None


def _unknown_rows(model: Checkpoint, reference: Checkpoint) -> InputError:
    lacking = reference if head_tokens(model) else model
    where = "into its folder" if lacking.folder else "into a model folder with these weights"
    return InputError(
        f"{lacking.label} has no vocab.json to say which letter each row of its CTC head stands for, and each training "
        f"run may number them anew. Copy the vocab.json that it was trained with {where}, or to keep the reference's "
        "head, list the models under `modules: {encoder: ...}`."
    )


def _fitted(model: Checkpoint, reference: Checkpoint, role: str) -> Checkpoint:
    """Where the origin has no head like theirs, the models' task vectors are taken from the reference's."""
    if model is reference or model.config.get("model_type") not in (None, reference.config["model_type"]):
        return model
    if role == "spare" or is_headless(model):
        return Reheaded(model, reference, reference)
    model = model.family.in_language_of(model, reference)
    if not model.config or role == "aligned":
        return model
    if same_rows(model, reference) and head_adapters(model) == head_adapters(reference):
        return model
    if role == "origin":
        return Reheaded(model, reference, reference)
    remedy = "To keep the reference's head, list the models under `modules: {encoder: ...}`."
    if head_adapters(model) != head_adapters(reference):
        raise InputError(f"{model.label} has other adapter layers than {reference.label}. {remedy}")
    if alphabet(model) == alphabet(reference):
        return _renumbered(model, reference)
    raise InputError(
        f"{model.label} has another vocabulary than {reference.label}, so the rows of their CTC heads mean other "
        f"letters. To align the rows by token, add `tokenizer: {{source: union}}` to the recipe. {remedy}"
    )


def _renumbered(model: Checkpoint, reference: Checkpoint) -> Checkpoint:
    """With the rows of its head in the order in which the reference has the same letters."""
    request = Tokenizer(source="base")
    _, aligned = align_by_token(request, lambda _: reference, [reference, model], reference.label, lambda _: [])
    numbers = {key: reference.config.get(key) for key in ("vocab_size", "pad_token_id")}
    return View(aligned, {**model.config, **numbers}, reference.companions())
