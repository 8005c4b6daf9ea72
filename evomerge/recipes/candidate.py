"""A recipe that is to be scored."""

from dataclasses import dataclass

from evomerge.recipes.recipe import Recipe


@dataclass(frozen=True)
class Candidate:
    label: str
    recipe: Recipe
    fingerprint: str
    """Of its weights. Recipes that are spelt differently but build the same model share their scores."""
