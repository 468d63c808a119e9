"""What code depends on besides itself and its values: libraries, environment variables, and the order of its dicts."""

import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from registry.freezing.describe import origins
from registry.freezing.describe.fingerprint import Walk
from registry.freezing.describe.strings import contents
from registry.freezing.describe.syntax import code_digest, nested_code
from registry.sources import libraries, variables

ORDER = " (the order of a dict in it)"

_HARMLESS = {"builtins", "functools", "math", "pathlib"}
_LOOKS_UNSEEN = ("stat", "lstat", "__import__", "eval", "exec")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_IN_A_SHELL = re.compile(r"\$\{{0,2}([A-Za-z_][A-Za-z0-9_]*)")


class Outside(NamedTuple):
    sources: dict[str, str]  # by a label
    variable_names: tuple[str, ...]  # that it may read, whether or not they are set
    functions: dict[str, str]  # a digest of each of the user's, so that an error can name the one that was edited
    is_plain: bool  # it uses nothing that could look at a file unseen

    @classmethod
    def of(cls, walk: Walk, fn: Any, *, tells_order: bool) -> "Outside":
        names = tuple(sorted(_variable_names(walk, fn)))
        variables.mentioned.update(names)
        tops = {name.partition(".")[0] for name in walk.modules} - {*origins.OURS, *origins.SCRIPTS, "", "None"}
        sources = libraries.labels_of(top for top in tops if not origins.is_user_module(sys.modules.get(top)))
        sources |= variables.labels_of(names) | (_orders(walk) if tells_order else {})
        functions = {each.__qualname__: code_digest(each.__code__).hex()[:8] for each in walk.functions}
        uses_modules = any(not origins.is_user_module(sys.modules.get(top)) for top in tops - _HARMLESS)
        names_used = {name for each in walk.functions for code in nested_code(each.__code__) for name in code.co_names}
        is_plain = bool(walk.functions) and not uses_modules and names_used.isdisjoint(_LOOKS_UNSEEN)
        return cls(sources, names, functions, is_plain)

    def variable_values(self) -> list[str | None]:
        return [os.environ.get(name) for name in self.variable_names]


def _variable_names(walk: Walk, fn: Any) -> set[str]:
    """Any text near code that looks at the environment may name a variable. A worker sees the names made up later."""
    codes = [code for function in walk.functions for code in nested_code(function.__code__)]
    held = [value for _, value, _ in walk.held]
    texts = {*_texts(codes), *(text for text in contents(held) if isinstance(text, str))}
    if hasattr(type(fn), "_takes_cells_as_written"):
        texts.add(repr(fn))  # a command, with its template
    names = {name for text in texts if "$" in text for name in _IN_A_SHELL.findall(text)}
    is_at_hand = any(value is os.environ or value is os.getenv for value in held)
    if is_at_hand or any(not {"environ", "getenv"}.isdisjoint(code.co_names) for code in codes):
        names.update(filter(_NAME.fullmatch, texts))
    return set(filter(variables.is_source, names))


def _texts(codes: Iterable[CodeType]) -> Iterator[str]:
    for code in codes:
        yield from (text for text in contents(code.co_consts) if isinstance(text, str))


def _orders(walk: Walk) -> dict[str, str]:
    by_label: dict[str, list[bytes]] = {}
    for label, digest in walk.orders:
        by_label.setdefault(label, []).append(digest)
    return {label + ORDER: hashlib.sha256(b"".join(sorted(each))).hexdigest()[:16] for label, each in by_label.items()}
