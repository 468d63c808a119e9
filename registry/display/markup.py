"""HTML and SVG in which text stays text: whatever is not a `Markup` is escaped, and cut to a bounded length."""

from collections.abc import Iterable, Sequence
from html import escape

from registry.base.errors import fit_to_show
from registry.base.terminal import cut_short, table_html

_LONGEST_TEXT = 300


class Markup(str):
    """Only this module makes one from text."""

    __slots__ = ()


def escaped(text: str, longest: int = _LONGEST_TEXT) -> Markup:
    return text if isinstance(text, Markup) else Markup(escape(cut_short(fit_to_show(text), longest)))


def joined(parts: Iterable[str]) -> Markup:
    return Markup("".join(map(escaped, parts)))


def tag(element: str, /, *children: str, **attributes: str | float) -> Markup:
    """`class_` is class, and `text_anchor` is text-anchor."""
    shown = "".join(f' {key.rstrip("_").replace("_", "-")}="{_value(value)}"' for key, value in attributes.items())
    return Markup(f"<{element}{shown}>{joined(children)}</{element}>")


def _value(value: str | float) -> str:
    return escape(value) if isinstance(value, str) else f"{round(value, 1):g}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, numbers: Iterable[int] = ()) -> Markup:
    """`numbers` are the columns to align on the right."""
    return tag("div", Markup(table_html(header, rows, numbers=set(numbers), escape=escaped)), class_="scroll")


def section(title: str, *content: str) -> Markup:
    return tag("section", tag("h2", title), *content)


def note(*sentences: str) -> Markup:
    return tag("p", *(f"{sentence} " for sentence in sentences if sentence), class_="note")


def legend(entries: dict[str, str]) -> Markup:
    """Labels by the class that has their colour."""
    keys = (tag("span", tag("i", class_=colour), label) for colour, label in entries.items())
    return tag("p", *keys, class_="legend")


def page(title: str, style: str, *body: str) -> str:
    policy = "default-src 'none'; style-src 'unsafe-inline'"  # the browser, too, is told to load and run nothing
    head = (
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{tag('title', title)}<style>{style}</style>"
    )
    return f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head>{tag("body", *body)}</html>\n'
