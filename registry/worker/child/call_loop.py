"""The only Python that runs for every call. It is generated, so that no tuple or dict is built for the arguments.

Storing to `cursor[0]` tells the supervisor which call this is. Python indexes a list at almost no cost, where
`zip` would add a quarter to the time of the quickest calls.
"""

import keyword
import os
from collections.abc import Callable
from typing import Any

from registry.worker.child.caller import Function
from registry.worker.shared_memory import CURSOR, SharedMemory

# Returns whether some result was not of the usual kind, and what was raised.
Loop = Callable[..., tuple[bool, BaseException | None]]

_LOOP = """
def burst(positions, {columns}unsent, capture, check, cursor=cursor, fn=fn, type=type):
    results, mixed = unsent.values, False
    {prepare}
    try:
        for position in positions:
            cursor[0] = position
            result = fn({arguments})
            {check}
            {keep}
            if not permit:
                break
    except BaseException as error:
        return mixed, error
    return mixed, None
"""

_KEEP_ANY = """
            if type(result) is not kind:
                mixed = True
                result = capture(result)
            results.append(result)
"""

_KEEP_DICT = """
            if type(result) is dict and len(result) == {width}:
                {keys}, = result
                {values}, = result.values()
                if {is_alike}:
                    {appends}
                    results.append(form)
                    if permit:
                        continue
                    break
            mixed = True
            results.append(capture(result))
"""


class CallLoops:
    """The forms of the loop for one function. Each is compiled when it is first needed."""

    def __init__(self, function: Function, shared: SharedMemory) -> None:
        version = function.version
        cursor = shared.slots[CURSOR : CURSOR + 1]
        self._globals: dict[str, Any] = {"fn": function.fn, "cursor": cursor, "permit": shared.permit}
        count = 1 if version.call == "group" else len(version.arguments)
        self._columns = [f"a{slot}" for slot in range(count)]
        self._arguments = self._write_arguments(function)
        self._compiled: dict[tuple[bool, int], Loop] = {}
        os.register_at_fork(after_in_child=self._in_forked_copy)

    def get(self, *, is_checked: bool, width: int) -> Loop:
        """With a `width`, the usual result is a dict of that many plain values."""
        if (is_checked, width) not in self._compiled:
            prepare, keep = _for_dicts(width) if width else ("kind = unsent.kind", _KEEP_ANY)
            source = _LOOP.format(
                columns="".join(f"{column}, " for column in self._columns),
                prepare=prepare,
                arguments=self._arguments,
                check="check()" if is_checked else "",
                keep=keep,
            )
            exec(compile(source, __file__, "exec"), self._globals)
            self._compiled[is_checked, width] = self._globals["burst"]
        return self._compiled[is_checked, width]

    def _in_forked_copy(self) -> None:
        """A call that forks may return in the copy too. The shared permit is not for the copy, which makes no more."""
        self._globals["permit"] = False

    def _write_arguments(self, function: Function) -> str:
        """The source between the call's brackets. The globals that it names are set on the way."""
        arguments = [f"{column}[position]" for column in self._columns]
        keywords = {}
        if function.version.call == "keyword":
            keywords = dict(zip(function.version.arguments, arguments, strict=True))
            arguments = []
        for slot, (name, value) in enumerate(function.const.items()):
            self._globals[f"c{slot}"] = value
            keywords[name] = f"c{slot}"
        for slot, (name, variable) in enumerate(keywords.items()):
            if name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name != "__debug__":
                arguments.append(f"{name}={variable}")
            else:  # any other text stays out of the source
                self._globals[f"n{slot}"] = name
                arguments.append(f"**{{n{slot}: {variable}}}")
        return ", ".join(arguments)


def _for_dicts(width: int) -> tuple[str, str]:
    def each(template: str, separator: str = ", ") -> str:
        return separator.join(map(template.format, range(width)))

    prepare = f"form, fields = unsent.form, unsent.fields; ({each('key{}')},), ({each('kind{}')},) = form"
    is_alike = each("k{0} is key{0} and type(v{0}) is kind{0}", " and ")
    appends = each("fields.append(v{})", "; ")
    return prepare, _KEEP_DICT.format(
        width=width, keys=each("k{}"), values=each("v{}"), is_alike=is_alike, appends=appends
    )
