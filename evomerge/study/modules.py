"""What a study merges of its kind of model, and which model supplies the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from evomerge.checkpoints.checkpoint import Checkpoint, Storage
from evomerge.checkpoints.ctc import alphabet, has_head, head_adapters, head_tokens, is_headless, same_rows
from evomerge.checkpoints.family import for_format
from evomerge.checkpoints.frozen import is_frozen
from evomerge.checkpoints.layout import WHOLE_MODEL, layout_of, module_names
from evomerge.checkpoints.views import View
from evomerge.config.documents import blame
from evomerge.errors import InputError
from evomerge.study.file import Study
from evomerge.study.space import BASE, REFERENCE


@dataclass(frozen=True)
class Heads:
    """What becomes of the CTC heads of Hugging Face models. The defaults suit every other model."""

    reference: str = BASE
    """The study's name for the reference model."""

    kept: bool = False
    """Whether they differ so much that only the reference's is used, even in the soup."""

    realigned: bool = False
    """Whether their rows must first be put in the reference's order."""

    notes: tuple[str, ...] = ()


def plan_heads(study: Study, models: Mapping[str, Checkpoint], file: Path) -> Heads:
    """From configurations and vocabularies alone."""
    base = models[BASE]
    chosen = REFERENCE if REFERENCE in models else BASE
    parents = {name: models[name] for name in study.models if has_head(models[name])}
    if not parents:
        return Heads(chosen, kept=has_head(models[chosen]))
    notes = []
    if chosen == BASE and (is_headless(base) or not all(_align(parent, base) for parent in parents.values())):
        chosen = next((name for name, parent in parents.items() if head_tokens(parent)), next(iter(parents)))
        cause = "has no CTC head" if is_headless(base) else "has another CTC head than its fine-tunes"
        notes.append(f"The base {cause}, so the merge gets the vocabulary of {chosen}. `reference` chooses another.")
    reference = models[chosen]
    for name, parent in parents.items():
        with blame(file, "models", name):
            if not (head_tokens(parent) or same_rows(parent, reference)):
                raise InputError(f"its head differs in size from that of {reference.label}. Copy its vocab.json in.")
            if has_head(reference) and head_adapters(parent) != head_adapters(reference):
                raise InputError(f"it has other adapter layers than {reference.label}. Remove one of the two.")
    if borrows_head(base, reference):
        notes.append("The base's figures are those of its encoder under the reference model's head, and mean little.")
        for name in study.objective.guards if BASE in study.against else ():
            with blame(file, "domains" if name in study.domains else "groups", name, "max_regression"):
                raise InputError("a guard compares with the base, which lacks these models' CTC head. Set `against`.")

    misaligned = [name for name, parent in parents.items() if not _align(parent, reference)]
    # Linear heads can be averaged wherever they began. Layers that each fine-tune began at random cannot.
    unrelated = len(parents) > 1 and head_adapters(reference) and head_adapters(base) != head_adapters(reference)
    kept = bool(misaligned or unrelated) and "ctc" not in (study.space.modules or ())
    if kept:
        cause = f"the head of {misaligned[0]} has other letters" if misaligned else "the base has no adapters"
        notes.append(f"Only the encoder is merged, since {cause}. The CTC head is that of {reference.label}.")
    rows_differ = any(has_head(one) and not same_rows(one, reference) for one in (base, *parents.values()))
    return Heads(chosen, kept, rows_differ and not kept, tuple(notes))


def _align(model: Checkpoint, reference: Checkpoint) -> bool:
    """Whether their heads have the same letters, in any order."""
    model = model.family.in_language_of(model, reference)
    spell_alike = same_rows(model, reference) or alphabet(model) == alphabet(reference) != set()
    return spell_alike and head_adapters(model) == head_adapters(reference)


def default_modules(reference: Checkpoint, heads: Heads, format: int) -> list[str]:
    """All that is learnt. What lies in no module falls to `default`."""
    places = layout_of(reference.names, for_format(reference.family, format)).places
    present = {module for place in places.values() for module in place.modules}
    if heads.kept:
        present.discard("ctc")
    modules = [module for module in module_names() if module in present and "." not in module]
    rest = [name for name, place in places.items() if not place.modules and not reference.is_training_aid(name)]
    has_rest = any(map(reference.is_learnt, rest))
    return [*modules, WHOLE_MODEL] if not modules or has_rest else modules


def frozen_modules(modules: Sequence[str], base: Checkpoint, others: Sequence[Checkpoint]) -> list[str]:
    """Those in which all the `others` have the base's weights and statistics. None if that is so of every module."""
    held: dict[str, list[str]] = {module: [] for module in modules}
    for name, place in layout_of(base.names, base.family).places.items():
        if (base.is_learnt(name) or name.endswith("running_mean")) and not base.is_training_aid(name):
            held.get((place.modules or [WHOLE_MODEL])[-1], []).append(name)

    def is_untouched(names: list[str]) -> bool:
        return bool(names) and all(is_frozen(name, one, base, rounded=True) for name in names for one in others)

    frozen = [module for module, names in held.items() if is_untouched(names)]
    # `default` takes whatever is not listed, so it would merge a frozen module too.
    has_rest = WHOLE_MODEL in modules and WHOLE_MODEL not in frozen
    return [] if has_rest or len(frozen) == len(modules) else frozen


def statistics_notes(reference: Checkpoint, parents: Sequence[Checkpoint], refits: bool) -> list[str]:
    """They are measured and not learnt, so no merge method applies to them."""
    names = [name for name in reference.tensors if name.endswith("running_mean")][:1]
    if any(name in one.tensors and one.identity(name) != reference.identity(name) for name in names for one in parents):
        remedy = "The refit measures them anew where that is better." if refits else "`reference` chooses another's."
        return [f"BatchNorm's running statistics are those of the reference model. {remedy}"]
    return []


def module_depths(reference: Checkpoint) -> dict[str, int]:
    """The layers of each module's deepest stack."""
    layout = layout_of(reference.names, reference.family)
    depths: dict[str, int] = {}
    for place in layout.places.values():
        for module in (*place.modules, WHOLE_MODEL):
            depths[module] = max(depths.get(module, 1), layout.depths.get(place.stack or "", 1))
    return depths


def borrows_head(model: Checkpoint, reference: Checkpoint) -> bool:
    """Whether it can transcribe only under the reference's head."""
    return has_head(reference) and (is_headless(model) or head_adapters(model) != head_adapters(reference))


def has_own_head(model: Checkpoint, reference: Checkpoint) -> bool:
    """Whether it can transcribe, but with other rows than the reference's."""
    if not has_head(model) or borrows_head(model, reference):
        return False
    return not same_rows(model.family.in_language_of(model, reference), reference)


def own_reference(model: Checkpoint, reference: Checkpoint) -> Checkpoint | None:
    """The reference with which a recipe gives this model as it is. None if the study's will do."""
    if has_own_head(model, reference):
        return model
    return None if all(map(model.is_learnt, model.tensors)) else _Described(model, reference)


class _Described(View):
    """A model's tensors with the reference's files, which a trainer's checkpoint lacks."""

    def __init__(self, model: Checkpoint, reference: Checkpoint) -> None:
        super().__init__(model, reference.config, reference.companions())
        self.folder = reference.folder
        self._storage = reference.stored_as

    @property
    def stored_as(self) -> Storage:
        return self._storage
