"""Threads that we can do without.

Python 3.12.0 to 3.12.2 start none once the main script has ended, and an executor's calls go on after that.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def start_thread(work: Callable[[], object], name: str | None = None) -> threading.Thread | None:
    """A daemon thread, or None if none can be started."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def map_in_threads(action: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    """In this thread and as many others as can be had. After an error, no more items are begun."""
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}
    errors: dict[int, BaseException] = {}

    def work() -> None:
        with suppress(IndexError):  # none is left
            while not errors:
                position, item = waiting.popleft()
                try:
                    results[position] = action(item)
                except BaseException as error:
                    errors[position] = error

    others: list[threading.Thread | None] = []
    try:
        others.extend(start_thread(work) for _ in range(min(threads, len(waiting)) - 1))
        work()
    finally:
        waiting.clear()
        for thread in filter(None, others):
            thread.join()
    if errors:
        raise errors[min(errors)]
    return [results[position] for position in range(len(results))]


def do_behind(action: Callable[[T], object], items: Iterable[T], is_slow: Callable[[T], bool]) -> None:
    """For each item in turn. A slow action runs in a thread, while this one makes the next item."""
    errors: list[BaseException] = []
    running: threading.Thread | None = None

    def work(item: T) -> None:
        try:
            action(item)
        except BaseException as error:
            errors.append(error)

    try:
        for item in items:
            if running:
                running.join()
            if errors:
                break
            running = start_thread(partial(work, item)) if is_slow(item) else None
            if not running:
                action(item)
    finally:
        if running:
            running.join()
    if errors:
        raise errors[0]
