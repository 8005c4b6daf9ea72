"""What a winner is, in words."""

from collections.abc import Sequence

from evomerge.searching.leaderboard import Finalist


def describe(winner: Finalist, parents: Sequence[str], adds: bool) -> str:
    """`adds` says whether the study adds to an earlier winner."""
    if winner.trial is None:
        return "The earlier winner stays." if adds else "The winner is the base model."
    recipe = winner.candidate.recipe
    blocks = list(recipe.blocks().values())
    used = [name for name in parents if any(name in block.contributors for block in blocks)]
    modules: dict[str, list[str]] = {}
    for block in blocks:
        modules.setdefault(block.strategy.name, []).append(f"the {block.module or 'model'}")
    methods = [f"{method} in {_listed(names)}" for method, names in modules.items()] if len(modules) > 1 else modules
    if len(used) > 1:
        sentence = f"The winner merges {_listed(used)} by {', and by '.join(methods)}"
    else:
        sentence = f"The winner is made from {used[0] if used else 'the base'} alone"
    if recipe.refit:
        sentence += ", and is refitted on their audio" if len(used) > 1 else ", and is refitted"
    if recipe.adapter:
        sentence += f", as one adapter of at most rank {recipe.adapter.rank}"
    left_out = [name for name in parents if name not in used]
    return f"{sentence}. It leaves out {_listed(left_out)}." if left_out and len(used) > 1 else f"{sentence}."


def _listed(names: Sequence[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last
