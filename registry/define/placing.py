"""Giving a call's rows their job ids, and each job of a map over groups its rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from registry.base.config import Config
from registry.base.errors import DamageError
from registry.define.matching import match
from registry.define.stored_rows import JobRows, write_axis
from registry.inputs.groups.grouping import Split
from registry.store.arguments import GROUP, GROUP_DIGEST, ArgumentReader, write_id_list
from registry.store.format import layout
from registry.store.format.ids import IdSet
from registry.store.format.maps import Axis, GroupIndex, Input, Map, Part
from registry.store.storage.files import FileRef, Files
from registry.store.storage.parquet import write_parquet
from registry.values import arrays


class Placement:
    """`rows` are one part, from position 0, with their repeat numbers. Making a Placement writes nothing."""

    def __init__(self, rows: JobRows, files: Files, map_: Map, next_id: int, config: Config) -> None:
        self._rows, self._files, self._next_id = rows, files, next_id
        self._new_path = partial(layout.new_jobs_file, map_.number)
        prefix, found = match(rows, files, map_, config)
        self.missing = IdSet.span(len(prefix), len(rows.jobs))  # positions of the rows that the map lacks
        if found is not None:
            gaps = pc.indices_nonzero(found.is_null()).view(pa.int64())
            self.missing = IdSet.from_arrow(pc.add(gaps, arrays.number(len(prefix))))
        added = IdSet.span(next_id, next_id + len(self.missing))
        self.jobs, self.order = prefix | added, None  # `order` has each row's id, unless they ascend
        if found is not None:
            found = pc.replace_with_mask(found, found.is_null(), added.to_arrow()) if added else found
            self.jobs = prefix | IdSet.from_arrow(found)
            order = pa.concat_arrays([prefix.to_arrow(), found])
            self.order = None if order.equals(self.jobs.to_arrow()) else order

    def ids(self) -> pa.Array:
        return self.jobs.to_arrow() if self.order is None else self.order

    def write_part(self) -> Part | None:
        rows, missing = self._rows, self.missing
        if not missing:
            return None
        axes = rows.parts[0].axes
        if missing == rows.jobs and rows.has_orders:
            axes = tuple(replace(axis, files=tuple(map(self._publish, axis.files))) for axis in axes)
        elif missing.is_span() and len(axes) == 1 and not axes[0].files:
            axes = (replace(axes[0], rows=len(missing), start=axes[0].start + missing.start * axes[0].step),)
        else:
            axes = (materialise(rows.only(missing), self._files, self._new_path),)
        return Part(self._next_id, len(missing), axes)

    def write_input(self) -> Input:
        if self.order is None:
            return Input(self.jobs)
        return Input(self.jobs, write_id_list(self._files, self._new_path(), self.order))

    def _publish(self, ref: FileRef) -> FileRef:
        return self._files.receive(self._new_path(), self._rows.files.checked_blocks(ref))


def materialise(rows: JobRows, files: Files, new_path: Callable[[], str]) -> Axis:
    """Some rows of any parts, as one axis."""

    def used_columns(table: pa.Table) -> pa.Table:
        return table.select([n for n in table.column_names if n != "job_id" and table[n].null_count < len(table)])

    objects = tuple(name for part in rows.parts for axis in part.axes for name in axis.objects)
    return replace(write_axis(map(used_columns, rows.tables()), files, new_path), objects=objects)


def restore_parts(files: Files, map_: Map, spool_files: Files, spooled: Sequence[Axis]) -> None:
    """Mapping the same rows again puts back their files, which a purge by age takes first."""
    fresh = {(ref["size"], ref["crc32"]): ref for axis in spooled for ref in axis.files}
    for ref in (ref for part in map_.parts for axis in part.axes for ref in axis.files):
        if same := fresh.get((ref["size"], ref["crc32"])):
            try:
                files.check(ref)
            except DamageError:
                files.receive(ref["path"], spool_files.checked_blocks(same), atomic=True)


def index_groups(files: Files, map_: Map, ids: pa.Array, split: Split) -> list[GroupIndex]:
    """For those of a split's groups, whose jobs are `ids`, that the map has with other rows or not at all."""
    stored = _digests(files, map_, map_.groups, IdSet.from_arrow(ids))
    pairs = zip(ids.to_pylist(), split.digests, strict=True)
    if not (placed := IdSet.of(job_id for job_id, digest in pairs if stored.get(job_id) != digest)):
        return []
    columns = {"job_id": ids, GROUP: arrays.texts(split.places), GROUP_DIGEST: arrays.texts(split.digests)}
    table = placed.keep_rows(arrays.table_of(columns)).sort_by("job_id")
    index = write_parquet(files, layout.new_jobs_file(map_.number), table.schema, [table])
    places = "\n".join(table[GROUP].to_pylist())
    used: tuple[FileRef, ...] = tuple(ref for ref in split.files if ref["path"] in places)
    return [GroupIndex(placed, index, used, split.objects)]


def changed_groups(files: Files, map_: Map, old: Sequence[GroupIndex], jobs: IdSet) -> IdSet:
    """Those of these jobs whose rows are not as `old` has them."""
    now_by_file = {each.index["path"]: each.jobs for each in map_.groups}
    moved = IdSet.union((each.jobs & jobs) - now_by_file.get(each.index["path"], IdSet()) for each in old)
    now = _digests(files, map_, map_.groups, moved)
    return IdSet.of(job_id for job_id, digest in _digests(files, map_, old, moved).items() if now.get(job_id) != digest)


def _digests(files: Files, map_: Map, indexes: Sequence[GroupIndex], jobs: IdSet) -> dict[int, str]:
    if not (jobs := jobs & IdSet.union(index.jobs for index in indexes)):
        return {}
    table = ArgumentReader(files).groups(replace(map_, groups=tuple(indexes)), jobs)
    return dict(zip(table["job_id"].to_pylist(), table[GROUP_DIGEST].to_pylist(), strict=True))
