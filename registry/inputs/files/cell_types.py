"""Decide what the cells of a text file stand for.

A cell's value follows from its own spelling (`1` is an integer also beside `0.5`), so rows added to a file later don't
turn the earlier ones into other jobs. Its column decides only what a cell can't: whether it is text, which mark is
the decimal one, and whether the day or the month comes first.
"""

import datetime
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from registry.base.errors import warn
from registry.inputs.files.text_files import at_line

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:cut]: number for number, name in enumerate(_MONTHS.split(), 1) for cut in (3, 9)}
_MONTH = f"(?:{'|'.join(_MONTH_NUMBERS)})"
_SIGN, _WHOLE, _POWER = "[+\u2212-]?", "(?:0|[1-9][0-9]*)", "(?:e[+-]?[0-9]+)"
_SMALL, _LARGE = "(?:0?[1-9]|1[0-2])", "(?:1[3-9]|2[0-9]|3[01])"
_TIME = r"(?:[t ][0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]{1,6})?)?(?:z|[+-][0-9]{2}:?[0-9]{2})?)?"

# A cell is of the first kind that it fits, in any letter case; if none, it is a word.
_SPELLINGS = {
    "integer": _SIGN + _WHOLE,
    "point or thousands": _SIGN + r"[1-9][0-9]{0,2}\.[0-9]{3}",
    "point": rf"{_SIGN}(?:{_WHOLE}\.[0-9]*|\.[0-9]+){_POWER}?",
    "float": f"{_SIGN}(?:{_WHOLE}{_POWER}|inf|infinity|nan)",
    "comma or thousands": _SIGN + "[1-9][0-9]{0,2},[0-9]{3}",
    "comma": f"{_SIGN}{_WHOLE},[0-9]+{_POWER}?",
    "code": "0[0-9]+",
    "missing": "na|n/a|#n/a|null|none",
    "bool": "true|false",
    "iso date": "[0-9]{4}-[0-9]{2}-[0-9]{2}",
    "date": "(?:[0-9]{4}[/-][0-9]{1,2}[/-][0-9]{1,2}"
    f"|[0-9]{{1,2}}[ -]{_MONTH}[ -][0-9]{{4}}|{_MONTH} [0-9]{{1,2}},? [0-9]{{4}}){_TIME}",
    "day first": f"{_LARGE}[./-]{_SMALL}[./-][0-9]{{4}}{_TIME}",
    "month first": f"{_SMALL}[./-]{_LARGE}[./-][0-9]{{4}}{_TIME}",
    "day or month": f"{_SMALL}[./-]{_SMALL}[./-][0-9]{{4}}{_TIME}",
    "short year": f"[0-9]{{1,2}}/[0-9]{{1,2}}/[0-9]{{2}}{_TIME}",
    "formatted": _SIGN + r"[1-9][0-9]{0,2}(?:(?:[,'\x{2019}\pZ][0-9]{3})+(?:\.[0-9]+)?|(?:[.\pZ][0-9]{3})+,[0-9]+)"
    r"|\([0-9.]+\)|[0-9.,]+-|-?\p{Sc} ?-?[0-9.,]+|-?[0-9.,]+\pZ?[%\p{Sc}]|#[a-z/0]+[!?]|[\x{ff0d}-\x{ff19}]+",
}
_NOT_AVAILABLE = "^(?:NA|N/A|n/a|#N/A|NULL)$"  # not `none` or `Na`, which are words unless a number is beside them
_POINTS, _COMMAS = ("point", "point or thousands"), ("comma", "comma or thousands")
_NUMBERS = ("integer", "float", *_POINTS, *_COMMAS)
_DATES = ("iso date", "date", "day first", "month first", "day or month", "short year")
_WORDS = r"[^\pL\pN]*(?:\pL[\pL\pN_.-]*[^\pL\pN]*)+|[0-9]+\pL[\pL\pN]*"  # with no number that stands by itself
_TYPED = ((_NUMBERS, "numbers"), (_DATES, "dates"), (("bool",), "true or false"))
_OWN_TYPES = "To choose the types yourself, use JSON Lines or Parquet, or read the file and give the table."


def _fits(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$", ignore_case=True)


class TextColumn:
    """First `survey` all the cells, then `decide`, then ask for their `values`."""

    def __init__(self, path: str, name: str, separator: str) -> None:
        self._path, self._name, self._separator = path, name, separator
        self.counts: Counter[str] = Counter()
        self._first: dict[str, tuple[int, str]] = {}  # the line and text of the first cell of each kind
        self._family = "text"
        self._is_all_missing = True

    def survey(self, lines: pa.Array, cells: pa.Array) -> None:
        lines, cells = lines.filter(cells.is_valid()), pc.utf8_trim_whitespace(cells.drop_null())
        if self._is_all_missing:
            self._is_all_missing = not pc.match_substring_regex(cells, _NOT_AVAILABLE).false_count
        spellings = {
            **_SPELLINGS,
            "header": "(?-i)" + "".join(f"\\x{{{ord(letter):x}}}" for letter in self._name),
            "word": _WORDS,
            "other": "(?s:.*)",
        }
        for kind, pattern in spellings.items():
            if not len(cells):
                return
            fits = _fits(cells, pattern)
            if fits.true_count:
                self.counts[kind] += fits.true_count
                row = pc.indices_nonzero(fits)[0].as_py()
                self._first.setdefault(kind, (lines[row].as_py(), cells[row].as_py()))
                lines, cells = lines.filter(pc.invert(fits)), cells.filter(pc.invert(fits))

    def kind_on(self, first_line: int) -> str | None:
        """Of the cell in the file's first row. None if that is empty."""
        return next((kind for kind, (line, _) in self._first.items() if line == first_line), None)

    def has_only_odd_cell_on(self, first_line: int) -> bool:
        """Whether the first row's cell is all that keeps this column from being of numbers, dates or booleans."""
        kind = self.kind_on(first_line)
        if kind in (None, "missing") or self.counts[kind] > 1:
            return False
        below = {each: count for each, count in self.counts.items() if count and each not in (kind, "missing")}
        return sum(below.values()) > 1 and any(kind not in kinds and set(below) <= set(kinds) for kinds, _ in _TYPED)

    def decide(self, in_file: Counter[str], units_line: int | None) -> None:
        """`in_file` counts the kinds of cell in all columns of numbers; `units_line` is from `find_units_line`."""
        kinds = set(self.counts) - {"missing"}
        if not kinds or "code" in kinds:  # beside `007`, `100` is a code too
            if kinds & {*_POINTS, *_COMMAS}:
                self._warn_of_text(["code"])
        elif kinds == {"bool"}:
            self._family = "bool"
        elif kinds <= set(_DATES):
            self._check_dates()
            self._family = "date"
        elif self.is_numeric():
            self._check_numbers(in_file)
            self._family = "number"
        else:
            self._check_mixture(kinds, units_line)

    def is_numeric(self) -> bool:
        return set(self.counts) <= {*_NUMBERS, "formatted", "missing"}

    def values(self, lines: pa.Array, cells: pa.Array) -> pa.Array | list[Any]:
        if self._is_all_missing:
            return pa.nulls(len(cells), pa.string())
        if self._family == "text":
            return cells
        cells = pc.utf8_trim_whitespace(cells)
        if self.counts["missing"]:
            cells = pc.if_else(_fits(cells, _SPELLINGS["missing"]), pa.nulls(len(cells), pa.string()), cells)
        if self._family == "bool":
            return _fits(cells, "true")
        if self._family == "number":
            return self._numbers(lines, cells)
        if set(self.counts) <= {"iso date", "missing"}:
            try:
                return cells.cast(pa.date32())
            except pa.ArrowInvalid:
                pass  # the slow way names the line
        return self._each(lines, cells, lambda text: _date(text, month_first=bool(self.counts["month first"])))

    def _numbers(self, lines: pa.Array, cells: pa.Array) -> pa.Array | list[Any]:
        if pc.string_is_ascii(cells).false_count or any(self.counts[kind] for kind in _COMMAS):
            cells = pc.replace_substring(pc.replace_substring(cells, "\u2212", "-"), ",", ".")
        cells = pc.ascii_ltrim(cells, "+")
        whole = pc.ascii_is_decimal(pc.ascii_ltrim(cells, "-"))
        longest = pc.max(pc.binary_length(cells)).as_py() or 0
        # Arrow converts only what is sure to fit its type.
        if not whole.false_count and longest <= 18:
            return cells.cast(pa.int64())
        if not whole.true_count and longest < 200 and not pc.match_substring_regex(cells, r"[eE].?\d{3}").true_count:
            return cells.cast(pa.float64())
        return self._each(lines, cells, _number)

    def _each(self, lines: pa.Array, cells: pa.Array, convert: Callable[[str], object]) -> list[Any]:
        texts = cells.to_pylist()
        values: dict[str | None, object] = {None: None}
        for text in pc.unique(cells.drop_null()).to_pylist():
            try:
                values[text] = convert(text)
            except ValueError as error:
                problem = f"{text[:50]!r} in column {self._name!r} can't be read: {error}. Correct it. {_OWN_TYPES}"
                raise at_line(self._path, lines[texts.index(text)].as_py(), problem) from None
        return list(map(values.__getitem__, texts))

    def _check_numbers(self, in_file: Counter[str]) -> None:
        self._refuse(["formatted"], "is not a plain number. Write it like -1234.5, with no thousands marks or units.")
        if self._separator == ",":
            self._refuse(_COMMAS, "could have a decimal comma or a thousands comma, or be a list. Write 1234.5.")
            return
        evidence = self.counts if self.counts["point"] or self.counts["comma"] else in_file
        if evidence["point"] == evidence["comma"] == 0:
            mark = "," if self._separator == ";" else "."  # semicolons are what decimal-comma countries save
        elif evidence["point"] and evidence["comma"]:
            mark = None
        else:
            mark = "." if evidence["point"] else ","
        if self.counts["point"] and self.counts["comma"]:
            line, cell = self._first["point"]
            self._refuse(["comma"], f"has a decimal comma, but {cell!r} on line {line} has a point. Use one of them.")
        doubtful = {".": "point or thousands", ",": "comma or thousands"}
        unsure = [kind for sign, kind in doubtful.items() if sign != mark]
        self._refuse(unsure, "could be a fraction or thousands. Remove the mark, or if it is a fraction add a 0 to it.")

    def _check_dates(self) -> None:
        advice = "Write dates as year-month-day, like 2024-01-31."
        self._refuse(["short year"], f"does not say which part is the day, the month and the year. {advice}")
        if self.counts["day first"]:
            self._refuse(["month first"], f"has the month first, but other dates there have the day first. {advice}")
        elif not self.counts["month first"]:
            self._refuse(["day or month"], f"could have the day or the month first. {advice}")

    def _check_mixture(self, kinds: set[str], units_line: int | None) -> None:
        """A slip among numbers would turn them all into text, and `"10" * 2` raises no error."""
        for family, what in _TYPED:
            count, odd = sum(self.counts[kind] for kind in family), kinds - set(family)
            others = sum(self.counts[kind] for kind in odd)
            if count < others:
                continue
            problem = f"is among cells that are {what}."
            self._refuse(odd & {"header"}, "repeats the header. Remove that line.")
            if others == 1 < count and self._earliest(odd)[0] == units_line:
                self._refuse(odd, f"{problem} If this line holds units or a second header, remove it.")
            if count > others:
                self._refuse(odd - {"word"}, f"{problem} Correct it, or leave the cell empty for None.")
            self._warn_of_text(odd)
            return
        if kinds & set(_POINTS):
            self._warn_of_text(kinds - set(_NUMBERS))

    def _warn_of_text(self, kinds: Iterable[str]) -> None:
        line, cell = self._earliest(kinds)
        warn(f"{self._path}, line {line}: {cell!r} makes all of column {self._name!r} text. {_OWN_TYPES}")

    def _earliest(self, kinds: Iterable[str]) -> tuple[int, str]:
        return min(self._first[kind] for kind in kinds)

    def _refuse(self, kinds: Iterable[str], problem: str) -> None:
        if found := [kind for kind in kinds if self.counts[kind]]:
            line, cell = self._earliest(found)
            raise at_line(self._path, line, f"{cell[:50]!r} in column {self._name!r} {problem} {_OWN_TYPES}")


def find_units_line(columns: list[TextColumn], first_line: int) -> int | None:
    """The first row's line, if the whole row looks like units. One name among numbers is just a value."""
    kinds = [kind for column in columns if (kind := column.kind_on(first_line))]
    if any(kind in typed for kind in kinds for typed, _ in _TYPED):
        return None
    odd = sum(column.has_only_odd_cell_on(first_line) for column in columns)
    is_alone_in_its_row = odd == len(kinds) == 1 < len(columns)
    return first_line if odd > 1 or is_alone_in_its_row else None


def values_as_written(cells: pa.Array) -> list[Any]:
    """A cell is a number only if `str` writes that number just so. Any other stays text."""

    def value(text: str) -> Any:
        with suppress(ValueError, OverflowError):
            number = _number(text)
            if str(number) == text and math.isfinite(number):
                return number
        return text

    values = {text: value(text) for text in pc.unique(cells.drop_null()).to_pylist()}
    return list(map(values.get, cells.to_pylist()))


def exact_float(text: str) -> float:
    """Like `float`, but a number never turns into infinity or zero."""
    value, digits = float(text), text.lower().partition("e")[0]
    if value in (0, float("inf"), float("-inf")) and re.search("[1-9]", digits):
        raise ValueError(f"{text[:50]} is beyond the range of a float")
    return value


def _number(text: str) -> int | float:
    return int(text) if text.lstrip("-").isdigit() else exact_float(text)


def _date(text: str, *, month_first: bool) -> datetime.date:
    day_text, *clock = re.split(r"[t ](?=[0-9]+:)", text.lower())
    parts = re.findall("[0-9]+|[a-z]+", day_text)
    if len(parts[0]) == 4 and parts[0].isdigit():
        year, month, day = parts
    elif parts[0].isalpha() or (month_first and parts[1].isdigit()):
        month, day, year = parts
    else:
        day, month, year = parts
    date = datetime.date(int(year), _MONTH_NUMBERS.get(month) or int(month), int(day))
    if not clock:
        return date
    hour, _, rest = clock[0].upper().partition(":")
    return datetime.datetime.combine(date, datetime.time.fromisoformat(f"{hour:0>2}:{rest}"))
