"""The report's HTML and SVG. All of the user's text is escaped here."""

import math
from collections.abc import Iterable, Sequence
from html import escape

from registry.base.errors import fit_to_show
from registry.base.terminal import cut_short, table_html

_LONGEST_TEXT = 300
WIDTH, LEFT, RIGHT = 960, 110, 930
TOP, AXIS = 8, 22  # the room above the marks, and below them

Ticks = Iterable[tuple[float, str]]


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


class Chart:
    """Positions are fractions of the plot's area, from its top left corner."""

    def __init__(self, label: str, height: float) -> None:
        self._label, self._height = label, height
        self._marks: list[Markup] = []

    def _x(self, x: float) -> float:
        return LEFT + x * (RIGHT - LEFT)

    def _y(self, y: float) -> float:
        return TOP + y * self._height

    def box(self, across: tuple[float, float], down: tuple[float, float], colour: str, tip: str = "") -> None:
        """Never so thin that it vanishes."""
        x, bottom = self._x(across[0]), self._y(down[1])
        width, height = max(0.6, self._x(across[1]) - x), max(1.0, bottom - self._y(down[0]))
        title = [tag("title", tip)] if tip else []
        self._marks.append(tag("rect", *title, x=x, y=bottom - height, width=width, height=height, class_=colour))

    def area(self, points: Iterable[tuple[float, float]], colour: str) -> None:
        corners = " ".join(f"{self._x(x):.1f},{self._y(y):.1f}" for x, y in points)
        self._marks.append(tag("polygon", points=corners, class_=colour))

    def upright(self, x: float, style: str) -> None:
        self._marks.append(tag("line", x1=self._x(x), x2=self._x(x), y1=self._y(0), y2=self._y(1), class_=style))

    def label_left(self, y: float, text: str) -> None:
        self._marks.append(tag("text", text, x=LEFT - 8, y=self._y(y) + 4, text_anchor="end"))

    def x_axis(self, ticks: Ticks, *, grid: bool = True) -> None:
        for x, text in ticks:
            if grid:
                self.upright(x, "grid")
            self._marks.append(tag("text", text, x=self._x(x), y=self._y(1) + 16, text_anchor="middle"))

    def y_axis(self, ticks: Ticks) -> None:
        """Here the fractions count from the bottom."""
        for y, text in ticks:
            self._marks.append(tag("line", x1=LEFT, x2=RIGHT, y1=self._y(1 - y), y2=self._y(1 - y), class_="grid"))
            self.label_left(1 - y, text)

    def svg(self) -> Markup:
        view = f"0 0 {WIDTH} {TOP + self._height + AXIS:.0f}"
        return tag("svg", *self._marks, viewBox=view, role="img", aria_label=self._label)


def round_steps(most: float, count: int = 5) -> list[float]:
    """From zero up to `most`, about `count` steps of 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(most / count))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * count >= most)
    return [n * step for n in range(int(most / step * 1.000001) + 1)]


def count_ticks(most: int) -> Ticks:
    return [(value / most, f"{value:,.0f}") for value in round_steps(most) if value == int(value)]


def percent(share: float) -> str:
    """Neither a few nor nearly all is rounded to none or all."""
    if 0.995 <= share < 1:
        return ">99%"
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{100 * share:.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"
