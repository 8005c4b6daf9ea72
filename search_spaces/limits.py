"""A study's `fix`, `bounds` and `keep`, in the units of a recipe."""

from collections.abc import Sequence
from dataclasses import replace

from evomerge.config.documents import FieldError
from evomerge.errors import InputError, suggest
from evomerge.strategies.parameters import Parameter, SearchRange
from evomerge.strategies.registry import find_strategy
from evomerge.study.space import BASE, SOLVED, SpaceOptions

SHARES = ("weight", "emphasis")
"""A model for which either is zero is left out."""


class Limits:
    """The ranges that a study allows, by `MODULE/PARAMETER/MODEL`. A shorter key covers all; the most specific wins."""

    def __init__(self, options: SpaceOptions, models: int) -> None:
        self._models = models
        self.kept = options.kept
        self._emphases = options.emphases
        self._guarded = options.guarded
        self.solved_once = options.solved_once
        self._given: dict[str, tuple[str, Sequence[float | str]]] = {}
        self._spellings: dict[str, None] = {}
        fixed = {key: [value] for key, value in (options.fix or {}).items()}
        for section, entries in {"fix": fixed, "bounds": options.bounds or {}}.items():
            for key, values in entries.items():
                if (spelling := "/".join(map(str.strip, key.lower().split("/")))) in self._given:
                    raise InputError(f"`{key}` is in `fix` or `bounds` twice. Remove one.")
                self._given[spelling] = f"`{section}` of `{key}`", values

    def methods(self, module: str, offered: Sequence[str]) -> tuple[str, ...]:
        place, values = self._find(module, "method", None)
        try:
            chosen = tuple(dict.fromkeys(find_strategy(str(value)).name for value in values))
        except FieldError as mistake:
            raise InputError(f"{place}: {mistake}") from None
        for method in set(chosen) - set(offered):
            raise InputError(f"{place}: {method} is not among the space's methods. Add it to `methods`.")
        return chosen or tuple(offered)

    def range(self, module: str, parameter: Parameter, owner: str | None) -> SearchRange:
        """One that is fixed has no width."""
        usual = parameter.search
        assert usual
        place, values = self._find(module, parameter.name, owner)
        held = self._emphases.get(str(owner), usual.centre) if parameter.name == "emphasis" else usual.centre
        # No dev set would show what these do to an earlier run's domains.
        acts_on_earlier = owner in self._emphases or (self._emphases and parameter.name in ("lambda", "ridge"))
        if self.is_solved(parameter) or (acts_on_earlier and parameter.name in (*SOLVED, "lambda") and not values):
            return SearchRange(held, held, held)
        if self.solved_once and parameter.name == "weight" and usual.low > 0:
            usual = replace(usual, low=0)  # There is no other way to leave a model out.
        if not values:
            return self._keeping(parameter, usual, owner)
        numbers = [value for value in values if not isinstance(value, str)]
        is_fixed = place.startswith("`fix`")
        if len(numbers) != len(values) or not (is_fixed or (len(numbers) == 2 and numbers[0] <= numbers[1])):
            form = "a number, such as 0.5" if is_fixed else "[LOW, HIGH], such as [0.2, 0.6]"
            raise InputError(f"{place}: write {form}, not {values[0] if is_fixed else values!r}.")
        (low, high), (least, most) = (numbers[0], numbers[-1]), parameter.limits
        if low < least or high > most:
            raise InputError(f"{place}: it must lie between {least} and {most}.")
        centre = usual.at(0.5, self._models)
        centre = centre if low < centre < high else (low + high) / 2
        return SearchRange(low, centre, high, log=usual.log and 0 < low < high, steps=usual.steps)

    def is_solved(self, parameter: Parameter) -> bool:
        return self.solved_once and parameter.name in SOLVED

    def check_keys(self) -> None:
        """Once every dimension has been asked for."""
        for spelling, (place, _) in self._given.items():
            if spelling not in self._spellings:
                raise InputError(f"{place}: the space has no such dimension. {suggest(spelling, self._spellings)}")

    def _keeping(self, parameter: Parameter, usual: SearchRange, owner: str | None) -> SearchRange:
        """A kept parent stays as it starts, and no other parent may outweigh it. Slerp's `t` is a share too.

        Nor may the whole merge shrink to suit the other parents' dev sets. Otherwise, under a guard, it may vanish.
        """
        if owner in self.kept or (self.kept and parameter.name == "t" and parameter.limits == (0, 1)):
            centre = usual.at(0.5, self._models)
            return SearchRange(centre, centre, centre)
        if self.kept and parameter.name in SHARES and owner != BASE:
            return replace(usual, high=usual.centre)
        if 0 < len(self.kept) < self._models and parameter.name == "lambda":
            return replace(usual, low=usual.centre)
        if self._guarded and parameter.name == "lambda" and not usual.log:
            return replace(usual, low=0)
        return usual

    def _find(self, module: str, parameter: str, owner: str | None) -> tuple[str, Sequence[float | str]]:
        modules = (module, module.partition(".")[0], None)
        spellings = [coordinate(part, parameter, model).lower() for model in (owner, None) for part in modules]
        self._spellings |= dict.fromkeys(reversed(spellings))
        return next((self._given[spelling] for spelling in spellings if spelling in self._given), ("", ()))


def coordinate(module: str | None, parameter: str, owner: str | None = None) -> str:
    return "/".join(filter(None, (module, parameter, owner)))
