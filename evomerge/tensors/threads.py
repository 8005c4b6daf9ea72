"""Using every core without letting the number of cores change a single bit."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import TypeVar

import torch

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@contextmanager
def fixed_order() -> Iterator[None]:
    """Run sums and matrix products on one thread: threads change the order of additions, and so the last bit."""
    if (threads := torch.get_num_threads()) == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def side_by_side(threads: int, device: str) -> Iterator[Executor]:
    """A pool whose tasks have one thread each, as the caller has. A GPU takes them in turn, to save its memory."""
    single = partial(torch.set_num_threads, 1)
    with fixed_order(), ThreadPoolExecutor(threads if device == "cpu" else 1, initializer=single) as pool:
        yield pool


def spread(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """`work` on each item, side by side on as many threads as PyTorch may use. Each item has just one."""
    threads = torch.get_num_threads()
    if min(threads, len(items)) <= 1:
        return [work(item) for item in items]
    waiting = list(enumerate(items))[::-1]
    results: dict[int, _Result] = {}
    inference = torch.is_inference_mode_enabled()

    def serve() -> None:
        try:
            with torch.inference_mode(inference):
                while share := _next(waiting):
                    results[share[0]] = work(share[1])
        finally:
            waiting.clear()  # After an error or Ctrl-C, the other threads end with the item at hand.

    others = [_pool(threads - 1, os.getpid()).submit(serve) for _ in range(min(threads, len(items)) - 1)]
    with fixed_order():  # This thread is awake already, and small tasks may be done before the others are.
        serve()
    for other in others:
        if not other.cancel():
            other.result()
    return [results[index] for index in range(len(items))]


def _next(waiting: list[_Item]) -> _Item | None:
    try:
        return waiting.pop()
    except IndexError:
        return None


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads, so each process has its own."""
    pool, started = ThreadPoolExecutor(threads), threading.Barrier(threads)

    def start(_: int) -> None:
        torch.get_num_threads()  # A thread takes on the process's setting at its first use, and then keeps it.
        started.wait()

    with fixed_order():
        list(pool.map(start, range(threads)))
    return pool
