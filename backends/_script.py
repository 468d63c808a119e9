"""The text of a job script."""

import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence

DEFAULT_TEMPLATE = "#!/bin/bash\n{{directives}}\n{{command}}\n"
_PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}")


def load_template(template: str | os.PathLike[str]) -> str:
    """Takes the text itself, or the path of a file."""
    if not isinstance(template, str | os.PathLike):
        raise TypeError(f"template must be a job script or the path of one, not {template!r}")
    text = os.fspath(template)
    if "\n" not in text:
        try:
            with open(os.path.expanduser(text), encoding="utf-8-sig") as file:
                text = file.read()
        except (OSError, UnicodeError) as error:
            raise ValueError(f"The template {text!r} can't be read from {os.getcwd()}: {error}") from None
    text = _PLACEHOLDER.sub(r"{{\1}}", text).strip() + "\n"
    found = _PLACEHOLDER.findall(text)
    preamble = text.partition("{{directives}}")[0].splitlines()

    def stands_alone_once(key: str) -> bool:
        return found.count(key) == 1 and "{{" + key + "}}" in text.splitlines()

    if unknown := set(found) - {"directives", "command", "name"}:
        problem = "has the unknown placeholder {{" + min(unknown) + "}}"
    elif not (stands_alone_once("directives") and stands_alone_once("command")):
        problem = "needs {{directives}} and {{command}} once each, on lines of their own"
    elif not text.startswith("#!"):
        problem = "must start with a #! line"
    elif any(line.strip() and not line.lstrip().startswith("#") for line in preamble):
        problem = "has a command above {{directives}}, where the scheduler would stop reading"
    else:
        return text
    raise ValueError(f"The template {problem}. The smallest one is:\n{DEFAULT_TEMPLATE}")


def fill(template: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda match: values[match[1]], template)


def shell_words(command: Sequence[str]) -> str:
    # Each break is inside single quotes, where '' is nothing to the shell. It keeps Grid Engine from reading a line
    # of the command as a directive, and Slurm from refusing a DOS line break.
    return shlex.join(command).replace("\n#", "\n''#").replace("\r\n", "\r''\n")


def directive_value(key: str, value: str) -> str:
    """Double quotes are the only quoting that all the schedulers read alike."""
    if re.search(r"""["'\\#$`]""", value):
        raise ValueError(f"{key}={value!r} can't be written in a directive. Quote it the scheduler's way, in extra.")
    return value if re.fullmatch(r"[\w@%+=:,./*-]+", value) else f'"{value}"'


def extra_lines(extra: Sequence[str]) -> list[str]:
    """One flag and its value may come as two items, but they must share a line."""
    lines: list[str] = []
    for text in map(str.strip, extra):
        if lines and not text.startswith("-"):
            lines[-1] += f" {text}"
        else:
            lines.append(text)
    return lines


def flags_in(extra: Sequence[str]) -> set[str]:
    return {word.partition("=")[0] for text in extra for word in shlex.split(text) if word.startswith("-")}


def clock(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def time_in(seconds: int, form: str = "%Y%m%d%H%M.%S") -> str:
    """The local time so many seconds from now, by default as every `qsub -a` takes it."""
    return time.strftime(form, time.localtime(time.time() + seconds + 1))


def in_units(amount: int, unit: int) -> int:
    """Rounded up: nobody should get less than they asked for, and 0 often means "no limit"."""
    return -(-amount // unit)


def mebibytes(size: int) -> int:
    return in_units(size, 2**20)
