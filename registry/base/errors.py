"""Our errors, and the words that several of them share."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from registry.base import secrets
from registry.base.terminal import harmless

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def fit_to_show(message: str) -> str:
    """Every error and warning of ours passes through here, so that none shows a secret or acts on a terminal."""
    return harmless(secrets.hide(message))


def _fit_arguments(error: Exception) -> None:
    error.args = tuple(fit_to_show(each) if isinstance(each, str) else each for each in error.args)


def with_fit_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a public method: the built-in errors that we raise for a wrong argument are made fit to show too."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except (TypeError, ValueError) as error:
            stack = error.__traceback__
            while stack and stack.tb_next:
                stack = stack.tb_next
            if stack and stack.tb_frame.f_code.co_filename.startswith(_PACKAGE):
                _fit_arguments(error)
            raise

    return call


class RegistryError(Exception):
    """Something went wrong that is not a wrong argument. The message says what, where and what to do."""

    __module__ = "registry"

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        _fit_arguments(self)


class ChangedError(RegistryError):
    """A map was given other code, const, seeding or argument names than its jobs have."""

    __module__ = "registry"


class IncompleteError(RegistryError):
    """An answer was asked for, but some of its jobs are not done."""

    __module__ = "registry"


class UncertainStart(RegistryError):
    """A scheduler may or may not have accepted a submission. Only a later poll can tell."""


class QuotaReached(RegistryError):
    """A scheduler takes no more jobs of this user until some have ended."""


class QueryError(RegistryError, ValueError):
    """SQL that can't be run: a wrong argument, or one that these results can't answer."""


class StorageError(RegistryError):
    """The file system or object store failed or refused."""

    def __init__(self, message: str, errno: int | None = None) -> None:
        super().__init__(message)
        self.errno = errno


class DamageError(RegistryError):
    """A file that the registry needs is missing or is not as it was written."""

    problem = "is damaged"  # what is wrong with it, in words that follow its name


def damaged(where: str, problem: str) -> DamageError:
    error = DamageError(
        f"{where} {problem}. Run `batchreg verify` (or reg.verify()) to see which jobs that affects; "
        "with repair=True they can be run again."
    )
    error.problem = problem
    return error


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
    warnings.warn(fit_to_show(message), stacklevel=level)
