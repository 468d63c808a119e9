"""What a map's commit gains from a call's rows: jobs for the new ones, and where each group's rows are."""

from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from registry.define.call_rows import CallRows, check_size
from registry.store.format.commits import MapCommit
from registry.store.format.ids import IdSet
from registry.store.format.maps import Input, Map, Part
from registry.store.format.needed import paths_of
from registry.store.snapshot import Snapshot
from registry.store.storage.files import Files

if TYPE_CHECKING:
    from registry.define.placing import Placement
    from registry.inputs.groups.grouping import Split

C = TypeVar("C", bound=MapCommit)


def with_rows(commit: C, snapshot: Snapshot, map_: Map, rows: CallRows) -> tuple[C, Input]:
    """Also returns the jobs of these rows."""
    files, next_id = rows.store.files, snapshot.state.next_id
    map_ = replace(map_, jobs=map_.all_jobs)  # a row that was set aside is the same job when it comes back
    has_files = any(axis.files for axis in rows.axes)
    if known := map_.inputs.get(rows.digest):
        if has_files:
            from registry.define.placing import restore_parts

            restore_parts(files, map_, rows.files, rows.axes)
        return commit, known
    if not rows.count:
        named = Input(IdSet())
    elif not map_.jobs and not has_files:  # nothing to compare, nothing to write
        check_size(next_id + rows.count)
        part = Part(next_id, rows.count, tuple(rows.axes))
        commit, named = replace(commit, part=part), Input(part.jobs)
    else:
        from registry.define.placing import Placement

        placement = Placement(rows.numbered, files, map_, next_id, rows.config)
        if placement.missing:
            rows.refuse_secrets(rows.axes, placement.missing)
        commit = with_placement(commit, files, snapshot, map_, placement, rows.split)
        named = placement.write_input()
    rows.keep(paths_of(commit))
    return replace(commit, digest=rows.digest, input=named), named


def with_placement(
    commit: C, files: Files, snapshot: Snapshot, map_: Map, placement: "Placement", split: "Split | None"
) -> C:
    """With the rows that the map lacks written."""
    check_size(snapshot.state.next_id + len(placement.missing))
    if split:
        from registry.define.placing import index_groups

        commit = replace(commit, groups=tuple(index_groups(files, map_, placement.ids(), split)))
    return replace(commit, part=placement.write_part())
