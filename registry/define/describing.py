"""Supplying the fields of arguments that were stored without them, or without their notes."""

from collections.abc import Collection

from registry.define.call_rows import CallRows
from registry.store.ids import IdSet
from registry.store.maps import Description, Map
from registry.values.names import is_fields, lacks_fields, lacks_notes


def describe_old_arguments(rows: CallRows, map_: Map, jobs: IdSet) -> Description | None:
    """`jobs` are those of these rows. Queries find a value's fields by its identity, so the axes serve as they are."""
    old = IdSet.union(part.jobs for part in map_.parts_around(jobs) if _is_old(part.columns)) & jobs
    for description in map_.descriptions:
        if not any(_is_old(axis.columns) for axis in description.axes):
            old -= description.jobs
    axes = [axis for axis in rows.axes if any(map(is_fields, axis.columns))]
    if not old or not axes:
        return None
    return Description(old, tuple(rows.published(axis, map_) for axis in axes))


def _is_old(columns: Collection[str]) -> bool:
    return lacks_fields(columns) or lacks_notes(columns)
