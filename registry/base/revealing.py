"""Puts this process's own values where `secrets.conceal` has left marks."""

import os
import re
import shlex
from typing import Any

from registry.base.errors import RegistryError
from registry.base.secrets import LAST_WORD, MARK, trimmed

_MARKED = re.compile(f"{MARK}([^>]+)>")


def reveal(value: Any) -> Any:
    """Undoes `secrets.conceal`. Raises RegistryError if this process lacks a variable."""
    kind = type(value)
    if kind is str:
        return _MARKED.sub(lambda found: _own_value(found[1]), value)
    if kind is bytes:
        return os.fsencode(reveal(os.fsdecode(value)))
    if kind in (list, tuple):
        return kind(map(reveal, value))
    if kind is dict:
        return {reveal(key): reveal(item) for key, item in value.items()}
    return value


def revealing_line(line: str) -> str:
    """A concealed line of shell, as one that reveals and runs itself. So a job script holds no secret either."""
    pieces = _MARKED.split(line)
    if len(pieces) == 1:
        return line
    words = [shlex.quote(piece) for piece in pieces]
    words[1::2] = [
        f'"${{{name}?}}"' if name.isidentifier() else f'"$(printenv {shlex.quote(name)})"' for name in pieces[1::2]
    ]
    return f"eval {''.join(words)}"


def _own_value(name: str) -> str:
    value = os.environ.get(name, "")
    if not value or not LAST_WORD.search(name.upper()):
        raise RegistryError(
            f"The environment variable {name} is not set on {os.uname().nodename}. Its value is a secret, so the "
            "registry has only its name. Set it where you submit the jobs, or in the workers' setup lines."
        )
    return trimmed(value)
