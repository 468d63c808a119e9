"""All that a function and its const lead to: code, globals, and what their strings name."""

import functools
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from registry.freezing import byvalue
from registry.freezing.describe.fingerprint import UsedGlobal, Walk
from registry.freezing.describe.strings import contents, is_formula_or_query, named_in_strings
from registry.freezing.describe.uses import Uses
from registry.freezing.modules import imported_state

# Each ends the label of a part that a version may lack. Two versions differ in such a part only if both have it.
NAMED_BY_ARGUMENT = " (named by an argument)"  # some rows need it, and others don't
ASSUMPTIONS = " (its assumptions)"  # optional, since stored versions may lack them

# The formulas that each function has been mapped over. A later `map` may replace the code before those jobs run.
_formulas: dict[str, set[str]] = {}


def label_of(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__name__", None)
    return f"function {name if isinstance(name, str) else type(fn).__name__}"


def recall_names(fn: Any, labels: Iterable[str]) -> bool:
    """Take on the globals that a stored version has for its arguments' sake, which another process may have mapped.

    True if any is new here, so that freezing again may give more.
    """
    dotted = {label.split()[1] for label in labels if label.endswith(NAMED_BY_ARGUMENT)}
    wanted = {f"@{name}" for path in dotted for name in (path, path.rpartition(".")[2])}
    formulas = _formulas.setdefault(label_of(fn), set())
    is_new = not wanted <= formulas
    formulas |= wanted
    return is_new


class Reach:
    def __init__(
        self,
        fn: Callable[..., Any],
        const: Mapping[str, Any],
        closely: bool,
        exactly: bool = False,
        *,
        conceals: bool = False,
    ) -> None:
        self._label = label_of(fn)
        self.walk = walk = Walk(home=fn, closely=closely, exactly=exactly, conceals=conceals)
        self.digests = [(self._label, walk.hold(self._label, fn))]
        for key, value in sorted(const.items()):
            digest = walk.digest(value) if isinstance(value, ModuleType) else walk.hold(f"const {key}", value)
            self.digests.append((f"const {key}", digest))
        self.used = walk.parts()
        self.used += imported_state(walk)
        if closely:
            self.digests += [(f"SymPy function {name}{ASSUMPTIONS}", digest) for name, digest in walk.assumptions]
            walk.saw_more |= bool(walk.assumptions)
        self.in_strings: dict[int, Uses] = {}  # by the id of a function
        self._known = set(map(_key, self.used))
        self._texts: set[str] = set()

    def follow_strings(self) -> list[UsedGlobal]:
        """The further globals that strings name, in the code met so far or in the values that it holds."""
        found: list[UsedGlobal] = []
        while True:
            self._texts |= _strings_in(self.walk)
            places = []
            for function in list(self.walk.functions):
                self.in_strings[id(function)] = named = byvalue.shippable(named_in_strings(function, self._texts))
                places += named.globals
            if not (fresh := self._take(places)):
                return found
            found += fresh

    def with_strings(self) -> list[UsedGlobal]:
        """The globals that are used, and then those that `follow_strings` adds."""
        return [*self.used, *self.follow_strings()]

    def follow_arguments(self, samples: Iterable[Any]) -> list[UsedGlobal]:
        """The further globals that these arguments name: as formulas, or in the strings of their own code."""
        items = list(contents(samples))
        formulas = _formulas.setdefault(self._label, set())
        formulas.update(item for item in items if isinstance(item, str) and is_formula_or_query(item))
        self._texts |= formulas
        found = self.follow_strings() if formulas else []
        # What such a function names outside its strings is in the identity of its jobs already.
        walk = Walk()
        for function in {item.__code__: item for item in items if isinstance(item, FunctionType)}.values():
            walk.digest(function)
        walk.parts()
        texts = _strings_in(walk)
        named = (byvalue.shippable(named_in_strings(function, texts)) for function in walk.functions)
        if fresh := self._take([place for uses in named for place in uses.globals]):
            found += fresh + self.follow_strings()
        return found

    def _take(self, places: list[tuple[dict[str, Any], str]]) -> list[UsedGlobal]:
        if all((id(namespace), key) in self._known for namespace, key in places):
            return []
        self.walk.want(places)
        fresh = [part for part in self.walk.parts() if _key(part) not in self._known]
        self._known.update(map(_key, fresh))
        return fresh


def _strings_in(walk: Walk) -> set[str]:
    return {text for text in contents(value for _, value, _ in walk.held) if isinstance(text, str)}


def _key(part: UsedGlobal) -> tuple[int, str]:
    return (id(part.namespace), part.key) if part.namespace is not None else (0, part.name)
