"""Find the line that names the columns of a CSV or TSV file, and with it the separator and any names of rows."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from registry.base.errors import warn

HEAD_LINES = 200  # the header is looked for in these
ROW_NAME = "row_name"  # the parameter that takes a row's name
SPACES = "spaces"  # as a separator: any number of them, as in a table whose columns are lined up
NUMERIC = re.compile(r"[+-]?[0-9.,]*[0-9]")
_SECTION = re.compile(r"\[[^\W\d][\w ]*\]")


class Row(NamedTuple):
    line: int
    separator: str
    cells: list[str]


def is_section(cells: list[str]) -> bool:
    """A line such as `[Data]`, of which a sequencer's sample sheet has several."""
    return len(cells) == 1 and bool(_SECTION.fullmatch(cells[0]))


def split_row(text: str, separator: str, more: Iterator[str]) -> tuple[list[str], int]:
    """The cells of the row that begins with this line, and how many lines it takes. Quotes keep their spaces."""
    if '"' not in text:
        return [cell.strip() for cell in text.split(None if separator == SPACES else separator)], 1
    cells, taken = [], 1
    is_lined_up = separator == SPACES
    if is_lined_up:
        separator = " "
    while True:
        if is_lined_up:
            text = text.lstrip()
        cell, found, after = text.partition(separator)
        if cell.lstrip().startswith('"'):
            lines, text = [], text.lstrip()[1:]
            while not (closed := re.match(r'((?:[^"]++|"")*+)"', text)):
                lines.append(text)
                text = next(more, "")
                if not text:
                    raise ValueError("a quote is opened and never closed. Close it, or remove it.")
                taken += 1
            stray, found, after = text[closed.end() :].partition(separator)
            if stray.strip():
                raise ValueError(f'{stray.strip()!r} follows a closing quote. Within quotes, write a quote as "".')
            cells.append("".join([*lines, closed[1]]).replace('""', '"'))
        else:
            cells.append(cell.strip())
        if not found or (is_lined_up and not after.strip()):
            return cells, taken
        text = after


def find_header(path: str, head: list[str], parameters: Sequence[str]) -> Row:
    separators, skipped = ",;\t|", 0
    if path.lower().endswith((".tsv", ".tab")):
        separators = "\t" if "\t" in next(filter(str.strip, head), "") else "\t,;|"
    if head and (told := re.fullmatch(r'"?sep=([^"\n])"?\n', head[0])):  # Excel's way to name the separator
        separators, skipped = told[1], 1
    readings = [_rows_of(head, skipped, separator) for separator in separators]
    rows = sorted(chain(*readings), key=lambda row: row.line)
    wanted = {name.casefold() for name in parameters}
    spaced = None if skipped else _header_with_spaces(path, head, wanted)
    if spaced and not any(cell.casefold() in wanted for row in rows if row.line <= spaced.line for cell in row.cells):
        return spaced
    if not rows:
        raise ValueError(f"{path} is empty. It needs a line that names the columns, then a line for each job.")
    likely = [row for reading in readings if (row := _likely_header(reading, head))]

    def matches(row: Row) -> int:
        named = [cell for cell in row.cells if cell]
        count = sum(cell.casefold() in wanted for cell in named)
        return count if 2 * count > len(named) or row in likely else 0

    best = max(rows, key=matches)
    if matches(best):
        return best
    first = max((row for row in rows if row.line == rows[0].line), key=lambda row: len(row.cells))
    best = min(likely, key=lambda row: (row.line, -len(row.cells)), default=first)
    if is_section(first.cells) and any(row.line > best.line and is_section(row.cells) for row in readings[0]):
        best = _start_of_widest_section(readings) or best
    if best.line > first.line:
        warn(f"{path}: line {best.line} was taken as the header, and the lines above it as a title.")
    return best


def with_row_names(header: Row, head: list[str], parameters: Sequence[str]) -> Row | None:
    """The header with an empty first cell, if it lacks one for the names of the rows, as R writes it."""
    separators = [header.separator]
    if len(header.cells) == 1:  # which shows no separator
        separators += ["\t", " "]
    for separator in separators:
        rows = rows_below(header._replace(separator=separator), head)
        names = [row.cells[0] for row in rows]
        are_longer = all(len(row.cells) == len(header.cells) + 1 for row in rows) and any(row.cells[-1] for row in rows)
        if not (are_longer and all(header.cells) and all(names) and len(set(names)) == len(names)):
            continue
        # A comma or a space too many may be part of a cell, as in `0,5` or `New York`, so those need more evidence.
        is_sure = separator not in (",", " ", SPACES) or ROW_NAME in parameters
        is_quoted = all(head[row.line - 1].startswith('"') for row in (header, *rows))
        is_numbered = separator == header.separator != "," and all(map(str.isdigit, names))
        is_indented = separator == SPACES and head[header.line - 1].startswith(" " * len(names[0]))
        if is_sure or is_quoted or is_numbered or is_indented:
            return Row(header.line, separator, ["", *header.cells])
    return None


def rows_below(header: Row, head: list[str]) -> list[Row]:
    """As far as the head can be read."""
    rows, lines, line = [], iter(head[header.line :]), header.line + 1
    for text in lines:
        try:
            cells, taken = split_row(text, header.separator, lines)
        except ValueError:
            break
        if any(cells):
            rows.append(Row(line, header.separator, cells))
        line += taken
    return rows


def _header_with_spaces(path: str, head: list[str], wanted: set[str]) -> Row | None:
    """Names with only spaces between them, if they are the parameters or can hardly be one name."""
    rows = _rows_of(head, 0, SPACES)
    for row in rows:
        text = head[row.line - 1]
        if re.search("[,;|\t]", text):
            return None
        if row.cells[0] == "#":  # as NumPy writes a header
            row = row._replace(cells=row.cells[1:])
        if len(row.cells) < 2:
            continue
        matches = sum(cell.casefold() in wanted for cell in row.cells)
        below = rows_below(row, head)
        tops_table = row.line == rows[0].line and {len(each.cells) - len(row.cells) for each in below} in ({0}, {1})
        may_be_one_name = path.lower().endswith((".csv", ".tsv")) and not matches and '"' not in text
        if 2 * matches > len(row.cells) or (tops_table and not may_be_one_name and not _has_other_header(head, row)):
            return _at_single_spaces(row, head) or row
    return None


def _has_other_header(head: list[str], title: Row) -> bool:
    return all(re.search("[,;|\t]", text) for text in head[title.line :] if text.strip())


def _at_single_spaces(header: Row, head: list[str]) -> Row | None:
    """Unless the columns are lined up, two spaces have an empty cell between them, as pandas writes it."""
    text = head[header.line - 1]
    if "  " in text or text.startswith("#"):
        return None
    single = Row(header.line, " ", split_row(text, " ", iter(()))[0])
    fits = all(len(row.cells) == len(single.cells) or all(row.cells + single.cells) for row in rows_below(single, head))
    return single if fits else None


def _rows_of(head: list[str], skipped: int, separator: str) -> list[Row]:
    rows = []
    for line, text in enumerate(head[skipped:], skipped + 1):
        try:
            cells = [cell.strip() for cell in split_row(text, separator, iter(()))[0]]
        except ValueError:
            continue
        if any(cells) and text.strip(' \t\n,;|"'):
            rows.append(Row(line, separator, cells))
    return rows


def _likely_header(rows: list[Row], head: list[str]) -> Row | None:
    """The first row to be as full as the table is wide, unless it holds a number; or the names above short rows."""
    if not rows:
        return None
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    table = [row for row in rows if len(row.cells) == width]
    # The first cell is left out: pandas and R write no name above their row numbers.
    used = {position for row in table for position in range(1, width) if row.cells[position]}
    first = next((row for row in table if all(row.cells[position] for position in used)), None)
    found = first if used and first and not _has_number(first) else None
    if width == 1 or (found and any(_has_number(row) for row in table if row.line > found.line)):
        return found
    return _names_above(table[0], rows, head) or _names_one_short(rows, head) or found


def _names_one_short(rows: list[Row], head: list[str]) -> Row | None:
    """The first row, if it names all columns but that of the row names."""
    top = rows[0]
    is_names = len(top.cells) > 1 and rows[1:] and rows[1].line == top.line + 1 and not _has_number(top)
    return top if is_names and with_row_names(top, head, ()) else None


def _names_above(short: Row, rows: list[Row], head: list[str]) -> Row | None:
    """The top of the wider lines right above this row, if it is a row of names and not a sentence with commas."""
    wider = {row.line: row for row in rows if len(row.cells) > len(short.cells)}
    line = short.line
    while line - 1 in wider:
        line -= 1
    top = wider.get(line)
    if top and all(top.cells) and not _has_number(top) and f"{top.separator} " not in head[line - 1]:
        return top
    return None


def _start_of_widest_section(readings: list[list[Row]]) -> Row | None:
    """Of equally wide ones, the last."""
    starts = [row for rows in readings for above, row in pairwise(rows) if is_section(above.cells)]
    return max((row for row in starts if len(row.cells) > 1), key=lambda row: (len(row.cells), row.line), default=None)


def _has_number(row: Row) -> bool:
    return any(map(NUMERIC.fullmatch, row.cells))
