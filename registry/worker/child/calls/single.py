"""One call for each job, in bursts of about two milliseconds.

Storing to `cursor[0]` tells the supervisor which call this is. Python indexes a list at almost no cost, where
`zip` would add a quarter to the time of the quickest calls.
"""

import keyword
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from registry.base.errors import DamageError
from registry.store.arguments import GROUP
from registry.store.format.maps import Version
from registry.store.storage.files import Files
from registry.store.storage.objects import Objects
from registry.values.arrays import columns_of
from registry.values.cells import PLAIN_TAGS
from registry.values.decode import decode
from registry.values.names import ARGUMENT, by_name
from registry.worker.child.calls import seeding
from registry.worker.child.calls.caller import BAD_ARGUMENTS, BAD_RESULT, CallMaker, Ended, Function, Surroundings
from registry.worker.child.outcomes import UnsentOutcomes
from registry.worker.messages import Task
from registry.worker.shared_memory import BURST, CURSOR, SharedMemory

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

_KEEP_TUPLE = """
            if type(result) is tuple and len(result) == {width}:
                {values}, = result
                if {is_alike}:
                    results.append(result)
                    if permit:
                        continue
                    break
            mixed = True
            results.append(capture(result))
"""
_BURST_SECONDS = 0.002
_TIMED_ALONE = 0.0008  # a call that takes this long is timed alone
_CHECKED_EACH = 5e-6  # after a call that takes this long, a look for leftovers costs too little to show
_POSITIONS = list(range(BURST))


class CallLoops:
    """The forms of the loop for one function. Each is compiled when it is first needed."""

    def __init__(self, function: Function, shared: SharedMemory) -> None:
        version = function.version
        cursor = shared.slots[CURSOR : CURSOR + 1]
        self._globals: dict[str, Any] = {"fn": function.fn, "cursor": cursor, "permit": shared.permit}
        count = 1 if version.call == "group" else len(version.arguments)
        self._columns = [f"a{slot}" for slot in range(count)]
        self._arguments = self._write_arguments(function)
        self._compiled: dict[tuple[bool, type | None, int], Loop] = {}
        os.register_at_fork(after_in_child=self._in_forked_copy)

    def get(self, unsent: UnsentOutcomes, *, is_checked: bool) -> Loop:
        """For what results have lately been: dicts or tuples of so many plain values, or else anything."""
        container: type | None = dict if unsent.form else tuple if unsent.kind is tuple else None
        width = len(unsent.form.keys) if unsent.form else len(unsent.item_kinds) if container else 0
        if (key := (is_checked, container, width)) not in self._compiled:
            prepare, keep = _keeping(container, width)
            source = _LOOP.format(
                columns="".join(f"{column}, " for column in self._columns),
                prepare=prepare,
                arguments=self._arguments,
                check="check()" if is_checked else "",
                keep=keep,
            )
            exec(compile(source, __file__, "exec"), self._globals)
            self._compiled[key] = self._globals["burst"]
        return self._compiled[key]

    def _in_forked_copy(self) -> None:
        """A call that forks may return in the copy too. The shared permit is not for the copy, which makes no more."""
        self._globals["permit"] = False

    def _write_arguments(self, function: Function) -> str:
        """The source between the call's brackets. The globals that it names are set on the way."""
        arguments = [f"{column}[position]" for column in self._columns]
        keywords = {}
        if function.version.call == "keyword":
            keywords = dict(zip(function.keywords, arguments, strict=True))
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


def _keeping(container: type | None, width: int) -> tuple[str, str]:
    """The source before the loop, and that which keeps a result."""

    def each(template: str, separator: str = ", ") -> str:
        return separator.join(map(template.format, range(width)))

    if container is None:
        return "kind = unsent.kind", _KEEP_ANY
    if container is tuple:
        is_alike = each("type(v{0}) is kind{0}", " and ")
        keep = _KEEP_TUPLE.format(width=width, values=each("v{}"), is_alike=is_alike)
        return f"{each('kind{}')}, = unsent.item_kinds", keep
    prepare = f"form, fields = unsent.form, unsent.fields; ({each('key{}')},), ({each('kind{}')},) = form"
    is_alike = each("k{0} is key{0} and type(v{0}) is kind{0}", " and ")
    appends = each("fields.append(v{})", "; ")
    return prepare, _KEEP_DICT.format(
        width=width, keys=each("k{}"), values=each("v{}"), is_alike=is_alike, appends=appends
    )


class SingleCalls(CallMaker):
    def __init__(self, function: Function, surroundings: Surroundings) -> None:
        super().__init__(function, surroundings)
        self._arguments = Arguments(self._files, function.version)
        self._streams = seeding.Streams()
        if function.version.seed is not None:
            self._streams.install()
        self._loops = CallLoops(function, self._shared)
        self._size, self._pace = 1, 1.0  # of the next burst; seconds for a call

    def load(self, task: Task, table: pa.Table) -> None:
        version = self._function.version
        self._seeds = None if version.seed is None else seeding.job_seeds(version, table)
        self._arguments.load(table)

    def seed_of(self, position: int) -> bytes | None:
        return self._seeds[position] if self._seeds else None

    def next_size(self, start: int) -> int:
        return self._size

    def learn(self, jobs: int, seconds: float) -> None:
        self._pace = max(seconds / jobs, 1e-9) if jobs else 1.0
        if self._pace > _TIMED_ALONE or self._function.version.call == "group":
            self._size = 1
        else:
            self._size = max(1, min(BURST, 4 * jobs, int(_BURST_SECONDS / self._pace)))

    def call(self, start: int, size: int) -> Ended:
        unsent, leftovers = self._unsent, self._leftovers
        try:
            columns = self._arguments.slice(start, size)
        except DamageError:
            raise
        except Exception as error:
            return Ended(error, BAD_ARGUMENTS, rows=1 if size == 1 else 0)
        positions: Iterable[int] = _POSITIONS if size == BURST else _POSITIONS[:size]
        if self._seeds is not None:
            positions = self._streams.seed_each(self._seeds[start : start + size])
        leftovers.is_checked_each = size > 1 and (self._pace > _CHECKED_EACH or leftovers.are_likely)
        loop = self._loops.get(unsent, is_checked=leftovers.is_checked_each)
        capture = unsent.writer.capture
        mixed, raised = loop(positions, *columns, unsent, capture, leftovers.check)
        if mixed:
            unsent.adapt()
        if raised is None:
            return Ended()
        unsent.trim_fields()  # a signal's handler may have raised while the loop took a dict apart
        stack = raised.__traceback__ and raised.__traceback__.tb_next
        if stack and stack.tb_frame.f_code is capture.__code__:
            return Ended(BaseException.with_traceback(raised, None), BAD_RESULT)
        return Ended(BaseException.with_traceback(raised, stack))

    @classmethod
    def prepare_one(cls, function: Function, files: Files, table: pa.Table) -> Callable[[], Any]:
        arguments = Arguments(files, function.version)
        arguments.load(table)
        return partial(function.call, [column[0] for column in arguments.slice(0, 1)])


class Arguments:
    """The Python values of a table of jobs, a column for each argument."""

    def __init__(self, files: Files, version: Version) -> None:
        self._version, self._get = version, Objects(files).get
        self._columns: list[Any] = []
        self._groups = None
        if version.call == "group":
            from registry.store.group_rows import GroupReader

            self._groups = GroupReader(files)

    def load(self, table: pa.Table) -> None:
        if self._groups:
            self._columns = table[GROUP].to_pylist()
            return
        cells = by_name(columns_of(table), ARGUMENT)
        # Values that a call could change are made anew for each call, and only when it is near.
        self._columns = [
            decode(cells[name], len(table), self._get) if cells[name].keys() <= set(PLAIN_TAGS) else cells[name]
            for name in self._version.arguments
        ]

    def slice(self, start: int, count: int) -> list[Sequence[Any]]:
        if self._groups:
            return [[self._groups.load(self._columns[start])]]
        return [self._values(column, start, count) for column in self._columns]

    def _values(self, column: Any, start: int, count: int) -> Sequence[Any]:
        if type(column) is dict:  # still as cells
            values = decode({tag: array.slice(start, count) for tag, array in column.items()}, count, self._get)
        else:
            values = column[start : start + count]
        return values.tolist() if isinstance(values, memoryview) else values
