"""Putting a failed call into words."""

import json
import os
import pickle
import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, TracebackType
from typing import Any

from registry.base import secrets
from registry.base.caches import BoundedCache
from registry.base.process import describe_exit
from registry.base.units import show_bytes, show_seconds
from registry.values.cells import ATOMS
from registry.worker.messages import EndCause, Ending, Failure

_LONGEST_MESSAGE = 4000
_LONGEST_TRACEBACK = 32000
_LONGEST_OUTPUT = 8000
_LARGEST_EXCEPTION = 64 << 10
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3\.\d+/|^<frozen |^" + re.escape(_OUR_FOLDER))
_STACK_LINE = re.compile(r'File "(.*)", line (\d+) in (.*)')
_WARNING_LINE = re.compile(r'^Warned: (".*")\n', re.MULTILINE)

_stacks = BoundedCache[Any, tuple[str, str]](1000)  # formatting is slow, and a million failures share a few stacks


def blame_program(error: BaseException, program: str) -> None:
    """Have this failure shown and grouped by the program that caused it, and not by our own lines."""
    vars(error)["_program"] = program


def from_exception(error: BaseException, stack: TracebackType | None, context: str = "") -> Failure:
    kind, program = type(error), vars(error).get("_program")
    stack = None if program else stack
    name = (
        kind.__qualname__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__qualname__}"
    )
    try:
        text = str(error)
    except BaseException:
        text = "<its message can't be printed>"
    message = clip(f"{name}: {context}{text}" if context or text else name, _LONGEST_MESSAGE)
    frames = tuple(_frames(stack))
    if frames not in _stacks:
        places = [(file, line, code.co_name) for file, code, line, _ in reversed(frames)]
        _stacks[frames] = ("".join(traceback.format_tb(stack)), _place(places))
    lines, place = ("", f"at {program}") if program else _stacks[frames]
    full = f"Traceback (most recent call last):\n{lines}{message}\n"
    try:
        if error.__cause__ or error.__context__ or hasattr(error, "__notes__") or isinstance(error, BaseExceptionGroup):
            full = "".join(traceback.format_exception(kind, error, stack))
        full += "".join(_captured_output(error, set()))
    except BaseException:  # a hostile exception keeps the plain form
        pass
    failure_kind = "memory" if isinstance(error, MemoryError) else "exception"
    full = clip(full, _LONGEST_TRACEBACK)
    return Failure(failure_kind, message, f"{name} {place}".strip(), full, exception=_pickled(error))


def _frames(stack: TracebackType | None) -> Iterator[tuple[str, CodeType, int, int]]:
    """All that a stack's text depends on. Equal code may be in two files, and the instruction decides the marks."""
    while stack:
        code = stack.tb_frame.f_code
        yield code.co_filename, code, stack.tb_lineno, stack.tb_lasti
        stack = stack.tb_next


def _captured_output(error: BaseException | None, seen: set[int]) -> Iterator[str]:
    """What a failed program wrote. `subprocess` and its like keep that in the exception, but not in its message."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    for inner in (
        error.__cause__,
        error.__context__,
        *(error.exceptions if isinstance(error, BaseExceptionGroup) else ()),
    ):
        yield from _captured_output(inner, seen)
    held = vars(error)
    for stream, output in (("stdout", held.get("stdout") or held.get("output")), ("stderr", held.get("stderr"))):
        if isinstance(output, str | bytes) and output:
            end = output[-_LONGEST_OUTPUT:]
            text = end if isinstance(end, str) else end.decode(errors="backslashreplace")
            text = secrets.current().hide_in_excerpt(text)
            heading = "The captured" if len(end) == len(output) else "The end of the captured"
            yield f"{heading} {stream} of this {type(error).__name__}:\n{text.rstrip()}\n"


def _pickled(error: BaseException) -> bytes:
    """Without the parts that are large or can't be pickled. Empty if even that fails."""
    from registry.freezing import exceptions, pickled_secrets, pickles

    with suppress(BaseException):
        if exceptions.is_plain(error) and not vars(error) and ATOMS.issuperset(map(type, error.args)):
            data = pickle.dumps(error, 5)  # several times quicker
        else:
            data = pickles.dumps(error)
        if len(data) <= _LARGEST_EXCEPTION:
            return pickled_secrets.hidden(data)
    with suppress(BaseException):
        data = pickles.dumps(exceptions.in_part(error, _part_or_text))
        if len(data) <= _LARGEST_EXCEPTION:
            return pickled_secrets.hidden(data)
    return b""


def _part_or_text(part: Any) -> Any:
    from registry.freezing import exceptions, pickled_secrets, pickles

    with suppress(Exception):
        if len(pickled_secrets.hidden(pickles.dumps(part))) <= _LARGEST_EXCEPTION // 4:
            return part
    return exceptions.LeftOut(clip(str(part), _LONGEST_MESSAGE), clip(repr(part), _LONGEST_MESSAGE))


def warning_line(warning: str) -> bytes:
    """For the file that gets the stack of a dying child, so that a call's warnings outlive its process."""
    return f"Warned: {json.dumps(warning)}\n".encode()


def from_ending(ending: Ending, stack: str, log: bytes, *, timeout: float | None, memory_limit: int | None) -> Failure:
    how = describe_exit(ending.code)
    if ending.cause is EndCause.TIMEOUT:
        name, message = "timeout", f"The call was ended after its call_timeout of {show_seconds(timeout or 0)}"
    elif ending.cause is EndCause.MEMORY:
        limit = f" of the {show_bytes(memory_limit)} allowed" if memory_limit else ""
        name, message = "out of memory", f"The call ran out of memory, at {show_bytes(ending.memory)}{limit}: {how}"
    else:
        name, message = how, f"The call ended its process: {how}"
    warnings = tuple(map(json.loads, _WARNING_LINE.findall(stack)))
    lines = _WARNING_LINE.sub("", stack).splitlines(keepends=True)
    stack = "".join(line for line in lines if f"{_OUR_FOLDER}worker{os.sep}" not in line)
    place = _place([(match[1], int(match[2]), match[3]) for match in _STACK_LINE.finditer(stack)])
    text = clip(f"{stack}{message}\n", _LONGEST_TRACEBACK)
    return Failure(ending.cause.value, message, f"{name} {place}".strip(), text, log, ending.seconds, warnings=warnings)


def from_lost_workers(count: int) -> Failure:
    message = f"The whole worker died during this call, {count} times; often a scheduler's memory limit does that"
    return Failure("crash", message, "killed its worker", message + "\n")


def _place(innermost_first: list[tuple[str, int, str]]) -> str:
    """The innermost line that is the user's own, which is where they will look."""
    frames = [frame for frame in innermost_first if not _LIBRARY.search(frame[0])] or innermost_first
    return clip("at {}:{} in {}".format(*frames[0]), 1000) if frames else ""


def clip(text: str, longest: int) -> str:
    """As it is stored: without secrets, of bounded length, and valid UTF-8."""
    text = secrets.hide(text)
    if len(text) > longest:
        text = f"{text[: longest // 2]} [... {len(text) - longest:,} characters left out ...] {text[-longest // 2 :]}"
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
