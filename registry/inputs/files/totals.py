"""Tell a line of totals from a job."""

import math
import re
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

_LABEL = re.compile(r"(grand )?(totals?|sum)\b", re.IGNORECASE)
_NUMBER = r"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"


def is_label(cell: str) -> bool:
    return bool(_LABEL.match(cell))


def are_totals(last_row: Sequence[str], blocks: Iterable[Sequence[pa.Array]]) -> bool:
    """Whether its numbers are the sums of those above. `blocks` are the columns of all rows, the last included."""
    written = {at: cell.replace(",", ".") for at, cell in enumerate(last_row) if re.fullmatch(_NUMBER, cell)}
    above = {at: -float(cell) for at, cell in written.items()}
    rows = 0
    for columns in blocks:
        rows += len(columns[0])
        for at in above:
            numbers = columns[at].filter(pc.match_substring_regex(columns[at], f"^{_NUMBER}$"))
            above[at] += pc.sum(pc.replace_substring(numbers, ",", ".").cast(pa.float64()), min_count=0).as_py()
    # A single row above, or only zeros, would also fit jobs that share their numbers, of which one is named "sum".
    if rows < 3 or not any(map(float, written.values())):
        return False
    return all(math.isclose(above[at], float(cell), abs_tol=_rounding(cell)) for at, cell in written.items())


def _rounding(number: str) -> float:
    """A spreadsheet saves the digits that it shows, so the last decimal of a sum may be one off."""
    decimals = number.partition(".")[2]
    return 1.01 * 0.1 ** len(decimals) if decimals.isdigit() else 0
