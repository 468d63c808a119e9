"""What a pickle holds, as a short text for people. Its opcodes are only read: nothing is imported, built or called."""

import pickletools
from itertools import islice
from typing import Any

from registry.base.terminal import cut_short
from registry.values.labels import LONGEST, label_of, stored_label

_MOST_OPCODES = 5000
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_SET": set}


def is_pickle(value: object) -> bool:
    """Whether it begins as ours do."""
    return type(value) is bytes and value.startswith(b"\x80\x05")


def blob_text(data: bytes) -> str:
    """For any BLOB that a query gives."""
    if is_pickle(data):
        try:
            return stored_label(data) or label_of(_Reader().read(data))
        except Exception:  # bytes that only begin as a pickle does
            pass
    return cut_short(repr(data[:LONGEST]), LONGEST)


class _Sketch:
    """Stands for a class or function, or for what calling one would make."""

    def __init__(self, name: str, arguments: list[Any] | None = None) -> None:
        self.name, self.arguments = name, arguments
        self.state: dict[Any, Any] = {}
        self._text = ""

    def __repr__(self) -> str:
        if self.arguments is not None and not self._text:
            self._text = f"{self.name}(…)"  # for where it contains itself
            words = [label_of(value) for value in self.arguments[:4]]
            words += [f"{key}={label_of(item)}" for key, item in islice(self.state.items(), 8) if str(key)[:1] != "_"]
            self._text = f"{self.name}({', '.join(words)})"
        return self._text or self.name


class _Reader:
    def __init__(self) -> None:
        self._stacks: list[list[Any]] = [[]]  # a new one begins at each MARK
        self._memo: list[Any] = []

    def read(self, data: bytes) -> Any:
        for opcode, argument, _ in islice(pickletools.genops(data), _MOST_OPCODES):
            if opcode.name == "STOP":
                return self._stacks[0][-1]
            self._apply(opcode, argument)
        outermost = self._stacks[0][0] if self._stacks[0] else tuple(self._stacks[1])
        if type(outermost) in _EMPTY.values() and len(self._stacks) > 1:
            self._fill(outermost, self._stacks[1], are_pairs=type(outermost) is dict)
        return _Sketch(outermost.name, [_Sketch("…")]) if isinstance(outermost, _Sketch) else outermost

    def _apply(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        name, stack = opcode.name, self._stacks[-1]
        if name == "MARK":
            self._stacks.append([])
        elif name == "MEMOIZE":
            self._memo.append(stack[-1])
        elif name.endswith("GET"):
            stack.append(self._memo[argument])
        elif not opcode.stack_before:
            if opcode.stack_after:
                stack.append(_EMPTY[name]() if name in _EMPTY else _CONSTANTS.get(name, argument))
        else:
            count, taken = len(opcode.stack_before), []
            if pickletools.markobject in opcode.stack_before:
                count, taken = opcode.stack_before.index(pickletools.markobject), self._stacks.pop()
            stack = self._stacks[-1]
            taken[:0] = [stack.pop() for _ in range(count)][::-1]
            if opcode.stack_after:
                stack.append(self._made(name, taken))

    def _made(self, opcode: str, taken: list[Any]) -> Any:
        if opcode.startswith("TUPLE") or opcode == "FROZENSET":
            return frozenset(taken) if opcode == "FROZENSET" else tuple(taken)
        if opcode == "STACK_GLOBAL":
            return _Sketch(taken[1])
        if opcode in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            return _called(taken[0].name, taken[1])
        target = taken[0]
        if opcode == "BUILD":
            if type(taken[1]) is dict:
                target.state = taken[1]
            elif target.name == "ndarray":
                target.arguments = [_Sketch(" x ".join(map(str, taken[1][1])))]
        else:
            self._fill(target, taken[1:], are_pairs=opcode.startswith("SETITEM"))
        return target

    def _fill(self, target: Any, items: list[Any], *, are_pairs: bool) -> None:
        if are_pairs:
            (target if type(target) is dict else target.state).update(zip(items[::2], items[1::2], strict=False))
        elif type(target) is set:
            target.update(items)
        elif items:
            (target if type(target) is list else target.arguments).extend(items)


def _called(name: str, arguments: tuple[Any, ...]) -> _Sketch:
    """Our own loaders, and NumPy's, stand for the thing that they load."""
    if name == "_load_class":
        return _Sketch(arguments[0][1].rpartition(".")[2])
    if name in ("_load_function", "_load_copy", "attribute", "member"):
        return _Sketch(arguments[name != "_load_copy"].rpartition(".")[2])
    if name == "getattr":
        return _Sketch(f"{label_of(arguments[0])}.{arguments[1]}")
    if name in ("_frombuffer", "_reconstruct"):
        return _Sketch("ndarray", [_Sketch(" x ".join(map(str, arguments[2])))] if name == "_frombuffer" else [])
    return _Sketch(name, list(arguments))
