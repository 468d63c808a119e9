"""Data goes to stdout, and all else to stderr."""

import json
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from registry.base.errors import fit_to_show
from registry.base.terminal import harmless, table_lines

if TYPE_CHECKING:
    from registry.display.status import Status


def say(message: str) -> None:
    print(fit_to_show(message), file=sys.stderr, flush=True)


def show(text: object) -> None:
    print(harmless(str(text)))


def show_json(data: Any) -> None:
    print(json.dumps(data, default=str))


def show_status(status: "Status", as_json: bool) -> None:
    if as_json:
        show_json(status._overview.counts)
    else:
        show(status)


def show_outcome(sentence: str, data: dict[str, Any], as_json: bool) -> None:
    """What a command that changes something has done."""
    if as_json:
        show_json(data)
    else:
        say(sentence)


def show_json_array(items: Iterable[bytes | memoryview]) -> None:
    """Each item is one or more JSON values, with a comma and a line end between them."""
    before = b"[\n"
    for item in items:
        sys.stdout.buffer.writelines([before, item])
        before = b",\n"
    sys.stdout.buffer.write(b"[]\n" if before == b"[\n" else b"\n]\n")


def show_table(schema: Any, batches: Iterable[Any], as_json: bool) -> None:
    """Every row, as the batches come."""
    from registry.query.as_text import cell_values, joined, json_rows, to_text
    from registry.values.duck_types import is_number
    from registry.values.labels import has_objects, readable
    from registry.values.table import distinct_names

    names = distinct_names(schema.names)
    if as_json:
        return show_json_array(joined(json_rows(names, batch), ",\n")[:-2] for batch in batches if len(batch))

    def cell(value: Any) -> str:
        if value is None:
            return "NULL"
        return readable(value) if has_objects(value) else to_text(value)

    def pages() -> Iterator[list[list[str]]]:
        for batch in batches:
            yield [list(map(cell, cell_values(column))) for column in batch.columns]

    for line in table_lines(names, list(map(is_number, schema.types)), pages()):
        print(line)
