"""Which environment variables are secrets, and how their values are kept out of what we store and say.

To *hide* a secret is to show `${NAME}` in its place, for good. To *conceal* it is to leave a mark, which the process
that needs the value *reveals* from its own environment. Run by its path, this file hides them in its standard input.
"""

import json
import os
import re
import sys
from typing import Any, AnyStr
from urllib.parse import quote, quote_plus

MARK = "<batchreg-secret:"  # then the name, and ">". Stored data holds it.

LAST_WORD = re.compile(r"(?:^|[^A-Z0-9])(KEY|TOKEN|SECRET|PASSWORD|PASS)$")
_SHORTEST = 8


def is_secret(name: str, value: str) -> bool:
    word = LAST_WORD.search(name.upper())
    if not word or len(value) < _SHORTEST or os.path.exists(os.path.expanduser(value)):
        return False
    return word[1] != "KEY" or any(map(str.isdigit, value))  # SORT_KEY=timestamp is none


class Secrets:
    """Those of one environment. False if it has none."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.names: dict[str, str] = {}  # by value
        for name, value in sorted(environment.items()):
            if is_secret(name, value):
                self.names.setdefault(trimmed(value), name)
        # The longest first, since one may be a part of another.
        self.names = dict(sorted(self.names.items(), key=lambda item: -len(item[0])))
        self._encoded = {os.fsencode(value): name for value, name in self.names.items()}
        self._spelled = {form: name for value, name in self.names.items() for form in _spellings(value)}

    def __bool__(self) -> bool:
        return bool(self.names)

    def name_in(self, data: str | bytes) -> str | None:
        """Of a secret that is in it."""
        values: dict[Any, str] = self.names if isinstance(data, str) else self._encoded
        for value, name in values.items():
            if value in data:
                return name
        return None

    def hide(self, text: AnyStr) -> AnyStr:
        if not self.names:
            return text
        if isinstance(text, bytes):
            return os.fsencode(self.hide(os.fsdecode(text)))
        for form, name in self._spelled.items():
            text = text.replace(form, f"${{{name}}}")
        return text

    def hide_in_excerpt(self, text: AnyStr) -> AnyStr:
        """Also drops what is left of a secret where the text was cut through it, at either end."""
        if not self.names:
            return text
        if isinstance(text, bytes):
            return os.fsencode(self.hide_in_excerpt(os.fsdecode(text)))
        text = self.hide(text)
        for value in self.names:
            for size in range(len(value) - 1, 3, -1):
                text = text.removesuffix(value[:size]).removeprefix(value[-size:])
        return text

    def conceal(self, value: Any) -> Any:
        """In text or bytes, and within lists, tuples and dicts of them. Anything else stays as it is."""
        kind = type(value)
        if kind is bytes:
            return os.fsencode(self.conceal(os.fsdecode(value))) if self.name_in(value) else value
        if kind is str and self.name_in(value):
            # In one pass, so that no secret is found in the mark of another.
            return re.sub("|".join(map(re.escape, self.names)), lambda found: f"{MARK}{self.names[found[0]]}>", value)
        if kind in (list, tuple):
            return kind(map(self.conceal, value))
        if kind is dict:
            return {self.conceal(key): self.conceal(item) for key, item in value.items()}
        return value


_latest: tuple[Any, Secrets] = None, Secrets({})


def current() -> Secrets:
    """This process's. It is quick enough to ask for each failure, since it compares the undecoded variables."""
    global _latest
    variables = getattr(os.environ, "_data", os.environ)
    if variables != _latest[0]:
        _latest = dict(variables), Secrets(dict(os.environ))
    return _latest[1]


def hide(text: AnyStr) -> AnyStr:
    return current().hide(text)


def conceal(value: Any) -> Any:
    return current().conceal(value)


def trimmed(value: str) -> str:
    """Without the line end that a key may bring from its file, and that a program may have stripped."""
    return value.strip() if len(value.strip()) >= _SHORTEST else value


def _spellings(value: str) -> list[str]:
    """As it is, and as messages quote it: in a repr, in JSON, in a URL."""
    data = os.fsencode(value)
    return [value, repr(value)[1:-1], repr(data)[2:-1], json.dumps(value)[1:-1], quote(data), quote_plus(data)]


if __name__ == "__main__":
    sys.stdout.buffer.write(hide(sys.stdin.buffer.read()))
