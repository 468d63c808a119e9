"""Giving a call's rows their job ids: those that the map has, and new ones for the rest."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from registry.base.config import Config
from registry.define.matching import Rows, match
from registry.define.staging import write_axis
from registry.store import layout
from registry.store.arguments import write_id_list
from registry.store.files import FileRef, Files
from registry.store.ids import IdSet
from registry.store.model import Axis, Input, Map, Part
from registry.values import arrays


@dataclass(frozen=True)
class Placed:
    part: Part | None
    input: Input
    order: Any  # the rows' ids, unless they ascend


def place(rows: Rows, stage_files: Files, files: Files, map_: Map, next_id: int, config: Config) -> Placed:
    """`rows` have their repeat numbers, and their files are in `stage_files`."""
    prefix, found = match(rows, files, map_, config)
    missing = IdSet.span(len(prefix), len(rows.jobs))
    if found is not None:
        missing = IdSet.from_arrow(
            pc.add(pc.indices_nonzero(found.is_null()).view(pa.int64()), arrays.number(len(prefix)))
        )
    (whole,), new_path = rows.parts, partial(layout.new_jobs_file, map_.number)
    part = None
    if missing == rows.jobs:
        part = Part(next_id, whole.count, tuple(publish(axis, stage_files, files, map_.number) for axis in whole.axes))
    elif missing.is_span() and len(whole.axes) == 1 and not (axis := whole.axes[0]).files:
        part = Part(
            next_id, len(missing), (replace(axis, rows=len(missing), start=axis.start + missing.start * axis.step),)
        )
    elif missing:
        axis = write_axis(map(_used_columns, rows.tables(missing)), files, new_path)
        objects = tuple(name for each in whole.axes for name in each.objects)
        part = Part(next_id, len(missing), (replace(axis, objects=objects),))
    added = part.jobs if part else IdSet()
    if found is None:
        return Placed(part, Input(prefix | added), None)
    found = pc.replace_with_mask(found, found.is_null(), added.to_arrow()) if added else found
    order = pa.concat_arrays([prefix.to_arrow(), found])
    jobs = prefix | IdSet.from_arrow(found)
    if order.equals(jobs.to_arrow()):
        return Placed(part, Input(jobs), None)
    return Placed(part, Input(jobs, write_id_list(files, new_path(), order)), order)


def _used_columns(table: Any) -> Any:
    used = [name for name in table.column_names if name != "job_id" and table[name].null_count < len(table)]
    return table.select(used)


def publish(axis: Axis, source: Files, files: Files, map_number: int) -> Axis:
    def copy(ref: FileRef) -> FileRef:
        with files.writer(layout.new_jobs_file(map_number)) as file:
            for block in source.checked_blocks(ref):
                file.write(block)
        return file.ref

    return replace(axis, files=tuple(map(copy, axis.files)))
