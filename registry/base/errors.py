"""Our errors, and the words that several of them share."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterable

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class RegistryError(Exception):
    """Something went wrong that is not a wrong argument. The message says what, where and what to do."""

    __module__ = "registry"


class ChangedError(RegistryError):
    """A map was given other code, const, seeding or argument names than its jobs have."""

    __module__ = "registry"


class IncompleteError(RegistryError):
    """An answer was asked for, but some of its jobs are not done."""

    __module__ = "registry"


class UncertainStart(RegistryError):
    """A scheduler may or may not have accepted a submission. Only a later poll can tell."""


class QueryError(RegistryError, ValueError):
    """SQL that can't be run: a wrong argument, or one that these results can't answer."""


class StorageError(RegistryError):
    """The file system or object store failed or refused."""

    def __init__(self, message: str, errno: int | None = None) -> None:
        super().__init__(message)
        self.errno = errno


class DamageError(RegistryError):
    """A file that the registry needs is missing or is not as it was written."""


def damaged(where: str, problem: str) -> DamageError:
    return DamageError(
        f"{where} {problem}. Run `batchreg verify` (or reg.verify()) to see which jobs that affects; "
        "with repair=True they can be run again."
    )


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped word, or else all of them."""
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[near[0]]!r}?"
    return f"Choose from: {', '.join(sorted(by_lower.values()))}." if by_lower else "There are none."


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in this package the cause was found."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith((_PACKAGE, contextlib.__file__)):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
