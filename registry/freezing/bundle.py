"""Pickles a function and its const for `thaw`.

Most goes into one pickle. Two kinds of value are pickled separately: a large one, so that it is stored once whatever
code goes with it; and one that a local module holds, which the worker loads only if importing the module gave another.
"""

import io
import pickle
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any, Literal

from registry.freezing import byvalue, exceptions, pickled_secrets
from registry.freezing.describe.fingerprint import SCALARS, Walk
from registry.freezing.describe.uses import Uses

LARGE = 64 << 10  # a value of this many bytes is an object of its own
MAPPED = 1 << 20  # an array of this many is mapped in the worker
MAX_MAPPED = 64  # each takes an open file there


@dataclass
class SeparateValue:
    value: Any
    place: tuple[str, str] | None = None  # module and dotted name
    digest: bytes = b""
    data: bytes | None = None  # None if it can't be pickled
    buffers: list[pickle.PickleBuffer] = field(default_factory=list)
    needs: set[str] = field(default_factory=set)  # functions and classes of the main pickle
    key: str = ""
    state: Literal["new", "open", "done"] = "new"


class Bundle:
    def __init__(self, imported: set[str], filled: set[str], in_strings: Mapping[int, Uses]) -> None:
        self.imported = imported  # modules whose source the worker runs
        self.filled = filled  # modules that start empty there, and get what the pickle puts into them
        self.in_strings = in_strings  # by the id of a function
        self.main = SeparateValue(None)
        self.separate_values: dict[str, SeparateValue] = {}
        self.functions: list[FunctionType] = []  # those that went by value
        self.has_secrets = False  # which the pickles only name
        self._apart: dict[int, SeparateValue] = {}
        self._definitions: dict[str, Any] = {}
        self._keys: dict[int, str] = {}
        self._ready: set[str] = set()
        self._mapped = 0

    def keep_apart(self, value: Any, label: str, place: tuple[str, str] | None = None) -> None:
        self._apart.setdefault(id(value), SeparateValue(value, place, key=label))

    def is_left_to_import(self, value: Any) -> bool:
        """Whether this is a module's own value that can't be pickled."""
        if not (separate := self._apart.get(id(value))) or not separate.place:
            return False
        self._build(separate)
        return separate.data is None

    def dump(self, payload: Any, first: Iterable[Any]) -> None:
        """Two pickles that share a memo: the code that separate values refer to, then the payload."""
        for value in first:
            if separate := self._apart.get(id(value)):
                self._build(separate)
        pickler = _Pickler(file := io.BytesIO(), self, self.main)
        pickler.dump(definitions := dict(self._definitions))
        self._ready = set(definitions)
        pickler.dump(payload)
        self.main.data = self.concealed(file.getvalue())
        self.functions = pickler.functions

    def problem(self, value: Any) -> Exception | None:
        """Why a value can't be pickled."""
        try:
            _Pickler(io.BytesIO(), self, SeparateValue(value), trial=True).dump(value)
        except Exception as error:
            return error
        return None

    def refer(self, value: Any, pickler: "_Pickler") -> tuple[str, str] | None:
        owner = pickler.separate
        inside = owner is not self.main and not pickler.trial
        if (separate := self._apart.get(id(value))) and value is not owner.value:
            self._build(separate)
            # One that is being pickled, or that needs the code being pickled, is part of a cycle: it goes in line.
            if separate.state == "done" and (inside or pickler.trial or separate.needs <= self._ready):
                owner.needs |= separate.needs
                return "piece", separate.key
        elif inside and isinstance(value, FunctionType | type) and pickler.by_value(value):
            if id(value) not in self._keys:
                if error := self.problem(value):
                    raise error
                self._keys[id(value)] = key = _unused(value.__qualname__, self._definitions)
                self._definitions[key] = value
            owner.needs.add(self._keys[id(value)])
            return "code", self._keys[id(value)]
        return None

    def map_buffer(self, buffer: pickle.PickleBuffer, separate: SeparateValue) -> bool:
        """False takes the buffer out of the pickle."""
        if memoryview(buffer).nbytes < MAPPED or self._mapped >= MAX_MAPPED or pickled_secrets.name_in_buffer(buffer):
            return True
        self._mapped += 1
        separate.buffers.append(buffer)
        return False

    def concealed(self, data: bytes) -> bytes:
        concealed = pickled_secrets.concealed(data)
        self.has_secrets |= concealed is not data
        return concealed

    def _build(self, separate: SeparateValue) -> None:
        if separate.state != "new":
            return
        separate.state, value = "open", separate.value
        try:
            if type(value) in (list, tuple, set) and SCALARS.issuperset(map(type, value)):
                separate.data = self.concealed(pickle.dumps(value, 5))  # without a call to us for each item
            else:
                _Pickler(file := io.BytesIO(), self, separate).dump(value)
                separate.data = self.concealed(file.getvalue())
        except Exception:
            if not separate.place:
                raise
            separate.buffers, separate.needs = [], set()
        if separate.place and separate.data is not None:
            separate.digest = Walk(conceals=True).digest(value)
        separate.state, separate.key = "done", _unused(separate.key, self.separate_values)
        self.separate_values[separate.key] = separate


def _unused(key: str, taken: dict[str, Any]) -> str:
    return f"{key} {len(taken)}" if key in taken else key


class _Pickler(byvalue.ValuePickler):
    def __init__(self, file: io.BytesIO, bundle: Bundle, separate: SeparateValue, trial: bool = False) -> None:
        super().__init__(file, lambda buffer: not trial and bundle.map_buffer(buffer, separate))
        self.bundle, self.separate, self.trial = bundle, separate, trial
        self.make_class = byvalue.new_class

    def is_imported(self, module: ModuleType | None) -> bool:
        return module is not None and module.__name__ in self.bundle.imported

    def is_shared(self, module: ModuleType | None) -> bool:
        return self.is_imported(module) or (module is not None and module.__name__ in self.bundle.filled)

    def named_in_strings(self, function: FunctionType) -> Uses | None:
        return self.bundle.in_strings.get(id(function))

    def persistent_id(self, value: Any) -> Any:
        return self.bundle.refer(value, self)

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), BaseException):
            return exceptions.reduce(value)
        form = super().reducer_override(value)
        if form is NotImplemented and type(value).__name__ == "ndarray" and value.nbytes >= MAPPED:
            if not (value.flags.c_contiguous or value.flags.f_contiguous):  # NumPy would copy it into the pickle
                return value.copy().__reduce_ex__(5)
        elif type(value).__name__ == "memmap" and type(value).__module__.startswith("numpy"):
            as_array = sys.modules["numpy"].asarray  # as it is, it too would be copied into the pickle
            return as_array, (as_array(value),)
        return form
