"""Open a text file in the encoding that it was saved in."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from registry.base.errors import warn

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_SAMPLE_BYTES = 64 << 20


def at_line(path: str, line: int, problem: str) -> ValueError:
    return ValueError(f"{path}, line {line}: {problem}")


def find_encoding(path: str) -> str:
    import chardet

    with open(path, "rb") as file:
        data = file.read(_SAMPLE_BYTES)
    encodings = (*_UNICODE, "cp1252")
    found = chardet.detect(
        data, include_encodings=encodings, max_bytes=_SAMPLE_BYTES, compat_names=False, no_match_encoding=None
    )
    encoding = found["encoding"]
    if encoding is None or encoding == "ascii":
        return "utf-8"
    if encoding == "cp1252":
        _warn_of_windows_1252(path)
    return encoding


@contextmanager
def open_text(path: str, encoding: str) -> Iterator[IO[str]]:
    """Every kind of line end reads as a newline."""
    try:
        with open(path, encoding=encoding) as file:
            yield file
    except UnicodeDecodeError:
        line, _ = _first_cell_with(path, encoding, "\ufffd")
        raise at_line(path, line, "the text is not all in one of Unicode and Windows-1252. Save it as UTF-8.") from None


def _warn_of_windows_1252(path: str) -> None:
    """Polish or Greek text has the same bytes, so only the user can tell."""
    line, cell = _first_cell_with(path, "cp1252", "[^\0-\x7f]")
    if cell:
        warn(f"{path} was read as Windows-1252, so line {line} has {cell!r}. If that looks wrong, save it as UTF-8.")


def _first_cell_with(path: str, encoding: str, character: str) -> tuple[int, str]:
    pattern = re.compile(character)
    with open(path, encoding=encoding, errors="replace") as file:
        for line, text in enumerate(file, 1):
            if found := pattern.search(text):
                cells = re.split('[,;|"\t\n]', text[max(0, found.start() - 30) : found.end() + 30])
                return line, next(filter(pattern.search, cells))
    return 1, ""
