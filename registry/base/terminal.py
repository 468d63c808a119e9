"""Tables and text for people to read, in which nothing of the user's can act as a control sequence or as markup."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_WIDEST_PADDING = 60  # one long cell must not push every row's next column off the screen


def harmless(text: str) -> str:
    """Line ends and tabs stay."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return text if text.isprintable() else harmless(text).replace("\n", "\\n").replace("\t", "\\t")


def printable(text: str) -> str:
    """One line in which every character can be seen, also a space that is not the usual one."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def first_line(text: str) -> str:
    return text.splitlines()[0] if text else ""


def cut_short(text: str, longest: int) -> str:
    """By characters. For a terminal's columns, use `cut_to_width`."""
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def table_text(
    names: Sequence[str], is_number: Sequence[bool], rows: Sequence[Sequence[str]], *, rule: bool = True
) -> str:
    """A small table, whole. `rule` draws a line below the names."""
    columns = [[row[slot] for row in rows] for slot in range(len(names))]
    return "\n".join(table_lines(names, is_number, [columns], rule=rule, widest=None))


def table_lines(
    names: Sequence[str],
    is_number: Sequence[bool],
    pages: Iterable[list[list[str]]],
    *,
    rule: bool = True,
    widest: int | None = _WIDEST_PADDING,
) -> Iterator[str]:
    """A page is some rows, column by column. The first sets the widths, and a later one can only add to them."""
    header = [one_line(name) for name in names]
    widths = [text_width(name) for name in header]

    def line(cells: Iterable[str]) -> str:
        padded = []
        for cell, width, is_on_the_right in zip(cells, widths, is_number, strict=True):
            gap = " " * (width - text_width(cell))
            padded.append(gap + cell if is_on_the_right else cell + gap)
        return "  ".join(padded).rstrip(" ")

    def head() -> str:
        return f"{line(header)}\n{line('─' * width for width in widths)}" if rule else line(header)

    has_head = False
    for page in pages:
        columns = [list(map(one_line, column)) for column in page]
        longest = [max(map(text_width, column), default=0) for column in columns]
        widths = [max(width, min(cell, widest or cell)) for width, cell in zip(widths, longest, strict=True)]
        if not has_head:
            has_head = True
            yield head()
        yield from map(line, zip(*columns, strict=True))
    if not has_head:
        yield head()


def table_html(
    names: Sequence[str],
    rows: Iterable[Sequence[str]],
    *,
    numbers: Collection[int] = (),
    escape: Callable[[str], str] | None = None,
) -> str:
    """The columns `numbers` get the class "n". `escape` makes HTML of a cell, in place of `html.escape`."""
    import html

    to_html = escape or html.escape

    def row(element: str, cells: Sequence[str]) -> str:
        tags = []
        for column, cell in enumerate(cells):
            style = ' class="n"' if column in numbers else ""
            tags.append(f"<{element}{style}>{to_html(cell)}</{element}>")
        return f"<tr>{''.join(tags)}</tr>"

    body = "".join(row("td", cells) for cells in rows)
    return f"<table><thead>{row('th', names)}</thead><tbody>{body}</tbody></table>"


def cut_to_width(text: str, width: int) -> str:
    if text_width(text) <= width:
        return text
    text = text[: max(0, width - 1)]
    while text and text_width(text) >= width:
        text = text[:-1]
    return f"{text}…"


def text_width(text: str) -> int:
    """In a terminal's columns."""
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text if not unicodedata.combining(c))
