"""Cut the rows of a CSV or TSV file into cells of text, each row with its line number.

Arrow reads every block of tidy lines. A block with anything else in it (a ragged line, a space before a quote,
a line break in a cell) is cut up here, line by line, so that it is either read rightly or refused by line.
"""

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain, islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from registry.base.errors import warn
from registry.base.units import show_count
from registry.inputs.files import totals
from registry.inputs.files.header import (
    HEAD_LINES,
    NUMERIC,
    ROW_NAME,
    SPACES,
    find_header,
    is_section,
    rows_below,
    split_row,
    with_row_names,
)
from registry.inputs.files.text_files import at_line, find_encoding, open_text

BLOCK_CHARACTERS = 1 << 20


class Block(NamedTuple):
    lines: pa.Array  # where each row begins
    columns: list[pa.Array]  # text; an empty cell is null


class Delimited:
    def __init__(self, path: str, parameters: Sequence[str], *, keep_row_names: bool) -> None:
        self.path, self._encoding = path, find_encoding(path)
        with open_text(path, self._encoding) as file:
            head = list(islice(file, HEAD_LINES))
        header = find_header(path, head, parameters)
        completed = with_row_names(header, head, parameters)
        header = completed or header
        self.header_line, self.separator, self._header = header
        # In these files, a row that is short may lack any of its cells, not just the last.
        self._needs_all_cells = bool(completed) or self.separator in (" ", SPACES)
        self._has_row_names = not self._header[0] and any(row.cells[0] for row in rows_below(header, head)[:1])
        if self._has_row_names and keep_row_names and ROW_NAME not in map(str.casefold, self._header):
            self._header[0] = ROW_NAME
        self.names = [name for name in self._header if name]
        if number := next(filter(NUMERIC.fullmatch, self.names), None):
            raise at_line(
                path,
                self.header_line,
                f"{number!r} is a value, not a name. Add a line above it that names the columns.",
            )
        self._short_rows, self._first_short_row = 0, (0, "")  # its line, and the first column that it lacks
        mark = re.escape(self.separator)
        self._tidy_quotes = re.compile(rf'"(?<![^{mark}\n]")(?!\s)(?:[^"\n]++|"")*+(?<!\s)"(?![^{mark}\n])')

    def blocks(self) -> Iterator[Block]:
        """The rows that are not empty, with the columns that have names."""
        last = None
        for block in self._all_blocks():
            if len(block.lines):
                last = block
            yield Block(block.lines, self._named_columns(block))
        if last:
            self._refuse_totals(last)

    def _refuse_totals(self, last: Block) -> None:
        cells = [column[-1].as_py() or "" for column in last.columns]
        label = next(filter(totals.is_label, cells), None)
        start = int(self._has_row_names)  # the rows' numbers are not summed
        if label and totals.are_totals(cells[start:], (block.columns[start:] for block in self._all_blocks())):
            problem = f"{label[:50]!r} is a line of totals: its numbers are the sums of those above."
            advice = "Remove it. If it is a row like the others, move it up."
            raise at_line(self.path, last.lines[-1].as_py(), f"{problem} {advice}")

    def _all_blocks(self) -> Iterator[Block]:
        self._short_rows = 0
        with open_text(self.path, self._encoding) as file:
            line = 1 + len(list(islice(file, self.header_line)))
            while text := file.read(BLOCK_CHARACTERS):
                text = (text + file.readline()).removesuffix("\n") + "\n"
                nul = text.find("\0")
                if nul >= 0:
                    where = line + text.count("\n", 0, nul)
                    raise at_line(self.path, where, "there is a NUL character. Remove it, or save the file again.")
                if block := self._read_tidy(text, line):
                    line += len(block.lines)
                else:
                    block, line = self._read_untidy(text, line, file)
                yield self._without_blanks(block)

    def warn_of_short_rows(self) -> None:
        """Once all the blocks have been read."""
        if self._short_rows:
            line, name = self._first_short_row
            others = f", as in {show_count(self._short_rows - 1, 'more row')}" if self._short_rows > 1 else ""
            warn(
                f"{self.path}, line {line}: the row ends before column {name!r}. The cells left off are None{others}. "
                f"If that is meant, write a {self.separator!r} for each of them."
            )

    def _read_tidy(self, text: str, line: int) -> Block | None:
        if self.separator == SPACES:
            return None
        if '"' in text and '"' in self._tidy_quotes.sub("", text):
            return None
        data, names = text.encode(), [str(position) for position in range(len(self._header))]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(delimiter=self.separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        if len(table) != text.count("\n"):
            return None
        columns = [pc.utf8_trim_whitespace(column.combine_chunks()) for column in table.columns]
        return Block(pa.arange(line, line + len(table)), columns)

    def _read_untidy(self, text: str, line: int, rest: Iterator[str]) -> tuple[Block, int]:
        stop, width = line + text.count("\n"), len(self._header)
        needed = max(position for position, name in enumerate(self._header) if name) + 1
        lines = chain((each + "\n" for each in text.split("\n")[:-1]), rest)
        starts, rows = [], []
        while line < stop:
            try:
                cells, taken = split_row(next(lines), self.separator, lines)
            except ValueError as error:
                raise at_line(self.path, line, str(error)) from None
            if any(cells):
                is_short = len(cells) < needed
                if is_short and is_section(cells):
                    raise at_line(self.path, line, f"{cells[0]} begins another section. Make the table the last one.")
                if any(cells[width:]) or (is_short and self._needs_all_cells):
                    raise at_line(self.path, line, self._misfit(len(cells), needed))
                if is_short:
                    if not self._short_rows:
                        self._first_short_row = line, next(filter(None, self._header[len(cells) :]))
                    self._short_rows += 1
                starts.append(line)
                rows.append((cells + [""] * width)[:width])
            line += taken
        columns = [pa.array([row[position] for row in rows], pa.string()) for position in range(width)]
        return Block(pa.array(starts, pa.int64()), columns), line

    def _misfit(self, cells: int, needed: int) -> str:
        problem = f"the header (line {self.header_line}) has {needed} cells and this line has {cells}."
        if cells < needed:
            counted = " The row's name counts as one." if self._has_row_names else ""
            return f'{problem}{counted} Write "" for an empty cell.'
        mark = " " if self.separator == SPACES else self.separator
        advice = f"Keep one table in the file, and put quotes around a cell that holds {mark!r}."
        if cells == needed + 1 and not self._has_row_names:
            advice += f' If each row begins with its name, begin the header with an empty cell: ""{mark}'
        return f"{problem} {advice}"

    def _without_blanks(self, block: Block) -> Block:
        filled = [pc.binary_length(column).cast(pa.bool_()) for column in block.columns]
        kept, nulls = reduce(pc.or_, filled), pa.nulls(len(block.lines), pa.string())
        columns = [pc.if_else(has_text, column, nulls) for has_text, column in zip(filled, block.columns, strict=True)]
        return Block(block.lines.filter(kept), [column.filter(kept) for column in columns])

    def _named_columns(self, block: Block) -> list[pa.Array]:
        columns = []
        for position, (name, column) in enumerate(zip(self._header, block.columns, strict=True)):
            is_row_names = position == 0 and self._has_row_names
            if name:
                columns.append(column)
            elif column.null_count < len(column) and not is_row_names:
                raise at_line(
                    self.path,
                    block.lines.filter(column.is_valid())[0].as_py(),
                    f"column {position + 1} holds {column.drop_null()[0].as_py()!r} but has no name in the header "
                    f"(line {self.header_line}). Name it, or remove it.",
                )
        return columns
