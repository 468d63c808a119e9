"""Running a program for one job: values become words, and what it prints becomes the result and the log."""

import codecs
import datetime
import enum
import json
import numbers
import os
import select
import shlex
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from registry.adapters import pipes
from registry.base import secrets
from registry.base.process import describe_exit
from registry.base.units import show_bytes
from registry.worker.failures import blame_program

OUTPUT_LIMIT = 64 << 20  # bytes; longer text would be no value in SQL
_ERROR_TAIL = 2000  # characters of stderr in a job's error


def to_word(name: str, value: Any, spec: str) -> str:
    if isinstance(value, enum.Enum):
        value = value.value
    if hasattr(value, "tolist") and not isinstance(value, numbers.Number):  # NumPy's arrays and booleans
        value = value.tolist()
    if isinstance(value, bytes | os.PathLike):
        value = os.fsdecode(value)
    if value is None:  # as an empty cell of a parameter file gives
        return ""
    if spec == "d" and not isinstance(value, numbers.Integral):  # a shell's arithmetic counts on getting digits
        raise TypeError(f"{{{name}:d}} takes a whole number, not {value!r:.60}.")
    if isinstance(value, str | numbers.Number | datetime.date | datetime.time | uuid.UUID):
        word = format(value, spec) if spec else str(value)
    else:
        try:
            word = json.dumps(value, ensure_ascii=False)
        except (TypeError, ValueError):
            raise TypeError(
                f"{{{name}}} is a {type(value).__name__}, which can't be written as a word of a command. "
                "Pass text, a number, a path, or a list or dict that JSON can hold."
            ) from None
    if "\0" in word:
        raise ValueError(f"{{{name}}} holds a NUL character, which no program can be given: {word!r:.60}")
    return word


def run_program(name: str, words: Sequence[str], *, as_json: bool, checks_pipes: bool) -> Any:
    """What it printed, without the last newline. Bytes that aren't UTF-8 are kept as `os.fsdecode` keeps them."""

    def failure(error: Exception, cause: str) -> Exception:
        error.add_note(f"The command was: {shlex.join(map(secrets.hide, words)):.2000}")
        blame_program(error, f"{name} ({cause})")
        return error

    code, output, complaint, code_in_pipe = _run_with_pipes(words) if checks_pipes else _run(words)
    if len(output) > OUTPUT_LIMIT:
        problem = f"{name} printed more than {show_bytes(OUTPUT_LIMIT)}, the limit on a result, and was stopped"
        raise failure(ValueError(f"{problem}. Have it write to a file in {{job_dir}}."), "too much output")
    said = f": {complaint}" if complaint else ""
    if code:
        ending = f"exited with code {code}" if code > 0 else f"was killed by {describe_exit(code)}"
        raise failure(ChildProcessError(f"{name} {ending}{said}"), describe_exit(code))
    if code_in_pipe:
        error = ChildProcessError(f"A program in a pipe exited with code {code_in_pipe}{said}")
        error.add_note("If that is no failure, write that program as (program || true).")
        raise failure(error, f"{describe_exit(code_in_pipe)} in a pipe")
    text = output.decode(errors="surrogateescape").removesuffix("\n")
    try:
        return json.loads(text) if as_json else text
    except ValueError as error:
        raise failure(ValueError(f"{name} printed no JSON ({error}): {secrets.hide(text)!r:.300}"), "no JSON") from None


class _Ending(NamedTuple):
    code: int
    output: bytearray
    complaint: str  # the end of its stderr
    code_in_pipe: int = 0


def _run(words: Sequence[str]) -> _Ending:
    pipe = subprocess.PIPE
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, bufsize=0) as process:
        try:
            output, complaint = _read_to_the_end(process)
        except BaseException:
            process.kill()
            raise
        if len(output) > OUTPUT_LIMIT:
            process.kill()
    return _Ending(process.returncode, output, complaint)


def _run_with_pipes(words: Sequence[str]) -> _Ending:
    with tempfile.NamedTemporaryFile(prefix="batchreg-") as noted:
        ending = _run(pipes.noting_codes(words, noted.name))
        return ending._replace(code_in_pipe=pipes.first_failure(noted.read(), has_complained=bool(ending.complaint)))


def _read_to_the_end(process: "subprocess.Popen[bytes]") -> tuple[bytearray, str]:
    """Its stdout, and the end of its stderr. That goes on to ours as it comes, so a call that is killed has a log."""
    assert process.stdout and process.stderr
    stdout, waiting = process.stdout.fileno(), select.poll()
    unfinished = {stdout, process.stderr.fileno()}
    for descriptor in unfinished:
        waiting.register(descriptor, select.POLLIN)
    output, complaint = bytearray(), ""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    while unfinished and len(output) <= OUTPUT_LIMIT:
        for descriptor, _ in waiting.poll():
            data = os.read(descriptor, 1 << 16)
            if not data:
                waiting.unregister(descriptor)
                unfinished.remove(descriptor)
            if descriptor == stdout:
                output += data
            elif text := decoder.decode(data, final=not data):
                sys.stderr.write(text)
                complaint = (complaint + text)[-_ERROR_TAIL:]
    return output, secrets.current().hide_in_excerpt(complaint).strip()
