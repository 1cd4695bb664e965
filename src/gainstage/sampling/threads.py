"""Threads that leave no trace in the values, and none in a forked child."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from typing import TypeVar

import torch

Task = TypeVar("Task")


def run_each(work: Callable[[Task], None], tasks: Sequence[Task], threads: int) -> None:
    """Do independent tasks on at most `threads` threads, of which this is one."""
    if threads == 1 or len(tasks) == 1:
        for task in tasks:
            work(task)
        return
    pending = iter(tasks)

    def take_turns() -> None:
        for task in pending:
            work(task)

    helpers = [
        _pool(threads - 1, os.getpid()).submit(take_turns) for _ in range(min(threads, len(tasks)) - 1)
    ]
    try:
        take_turns()
    finally:
        for helper in helpers:
            helper.result()


@lru_cache(maxsize=1)
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    # A forked child inherits the pool but not its threads, so each process gets its own.
    return ThreadPoolExecutor(threads, f"gainstage-{process}")


@contextmanager
def single_threaded() -> Iterator[int]:
    """Keep torch to one thread, since its rounding depends on their number. Yields the number it had."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield 1
        return
    torch.set_num_threads(1)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)
