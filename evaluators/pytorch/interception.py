"""Seeing, or supplying, what passes through one part of a model while the model runs as it always does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


class _Reached(Exception):
    """Ends a pass that has given what it was run for."""


@contextmanager
def replaced(owner: object, method: str, substitute: Callable[..., Any]) -> Iterator[None]:
    """For this object alone."""
    vars(owner)[method] = substitute
    try:
        yield
    finally:
        del vars(owner)[method]


def output_of(part: nn.Module, run: Callable[[], object]) -> Any:
    """Of the part's first call, at which `run` is ended."""
    return _caught(lambda catch: part.register_forward_hook(lambda _, __, output: catch(output)), run)


def arguments_of(part: nn.Module, run: Callable[[], object]) -> dict[str, Any]:
    """The named ones of the part's first call, before which `run` is ended."""
    return _caught(
        lambda catch: part.register_forward_pre_hook(lambda _, __, named: catch(named), with_kwargs=True), run
    )


def _caught(register: Callable[[Callable[[Any], None]], Any], run: Callable[[], object]) -> Any:
    """Several threads may wait for one part, since each gets what its own pass raises."""
    with register(_end):
        try:
            run()
        except _Reached as reached:
            return reached.args[0]
    raise LookupError("the model never calls that part")


def _end(value: Any) -> None:
    raise _Reached(value)
