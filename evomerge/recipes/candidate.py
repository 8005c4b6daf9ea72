"""A recipe that is to be scored."""

from dataclasses import dataclass

from evomerge.recipes.recipe import Recipe


@dataclass(frozen=True)
class Candidate:
    """A recipe to be scored, with the fingerprint of its weights. Recipes that build one model share their scores."""

    label: str
    recipe: Recipe
    fingerprint: str
