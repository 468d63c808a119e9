"""A field of a stored value as the cell of an argument, with no code run."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from registry.values.cells import Cell, CellWriter
from registry.values.data_pickles import HasObjects, load_data
from registry.values.fields.members import CLASS, members_of
from registry.values.fields.outline import outline_of
from registry.values.labels import with_label
from registry.values.names import (
    EXACT,
    EXACT_LARGE,
    FIELDS,
    IDENTITY,
    LABEL,
    NODE,
    NOTES,
    OPAQUE,
    SCALAR,
    VALUED,
    FieldPath,
    path_word,
    word_path,
)


def field_at(value: Any, path: FieldPath) -> Any:
    """Stored pickles call this by name."""
    for key in path:
        if key == CLASS and not isinstance(value, dict):
            return type(value).__name__
        value = (members_of(value) or {})[key]
    return value


def field_cell(
    writer: CellWriter,
    path: FieldPath,
    data: bytes,
    outline: str,
    notes: str | None,
    leaves: Mapping[str, Sequence[Any]],
) -> Cell:
    """The rest is what was stored of the whole value: `data` is its pickle, and `leaves` are by tag.

    If only code could take the field from that pickle, the cell has a pickle that does so as it is loaded.
    """
    from registry.freezing.byvalue import Call

    try:
        return writer.cell(field_at(load_data(data), path))
    except HasObjects:
        pass
    words, own_notes = _below(path, outline), _below(path, notes or "")
    shown = _rebuilt(words, leaves)
    cell = writer.cell(shown)
    if notes is not None and not own_notes:
        return cell
    taking = pickle.dumps(Call(field_at, Call(pickle.loads, data), path), 5)
    how, _, key = own_notes.pop((), "").partition("#")
    if how == LABEL:
        cell = Cell({FIELDS: outline_of((((), OPAQUE),))})
    elif FIELDS in cell:
        cell[FIELDS] = outline_of(tuple((inner, word.partition("#")[0]) for inner, word in words.items()))
    if FIELDS in cell:
        cell.pop("pickle", None)
        cell.update(writer.stored(with_label(taking, shown), "pickle", "large"))
        cell[NOTES] = " " + "".join(f"{path_word(inner)}={note} " for inner, note in own_notes.items())
        if notes is None:
            del cell[NOTES]
    else:
        cell.pop(EXACT, None)
        cell.update(writer.stored(taking, EXACT, EXACT_LARGE))
    if how and how != SCALAR:
        cell[IDENTITY] = bytes.fromhex(key)
    return cell


def _below(path: FieldPath, words: str) -> dict[FieldPath, str]:
    """What an outline or the notes say of a field and of all below it, by the path from there."""
    found = {}
    for word in words.split():
        place, _, said = word.partition("=")
        if (inner := word_path(place))[: len(path)] == path:
            found[inner[len(path) :]] = said
    return found


def _rebuilt(words: Mapping[FieldPath, str], leaves: Mapping[str, Sequence[Any]]) -> Any:
    """The value that an outline describes, with a dict for whatever has fields."""
    values: dict[FieldPath, Any] = {}
    for path, word in words.items():
        kind, _, position = word.partition("#")
        if kind in (NODE, VALUED):
            values[path] = {}
        else:
            values[path] = leaves[kind][int(position) - 1] if position else None
        if path:
            values[path[:-1]][path[-1]] = values[path]
    return values[()]
