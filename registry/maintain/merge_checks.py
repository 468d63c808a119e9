"""Whether a map of another registry is the same as ours, so that their results may be mixed."""

import os

from registry.base.errors import ChangedError, RegistryError
from registry.define.tracking import read_index
from registry.define.versions import differences, is_same_code
from registry.inputs.input_files import Found, first_difference
from registry.store.files import Files
from registry.store.maps import Map, Version
from registry.store.snapshot import Snapshot
from registry.store.state import State


def check_mergeable(files: Files, state: State, their_files: Files, theirs: Snapshot) -> None:
    """Of all maps, so that a refusal comes before anything is added."""
    for map_ in theirs.state.maps.values():
        if map_.name in theirs.state.stages:
            raise _stage_error(map_.name, f"in {their_files.url}")
        ours = own_map(state, map_)
        if ours.jobs:
            for key in theirs.by_version(map_.number):
                if own_version(ours, map_.versions[key]) is None:
                    raise ChangedError(
                        f"In {their_files.url}, map {map_.name!r} has kept jobs of code that this registry never ran. "
                        f"What differs: {differences(ours.versions[ours.version], map_.versions[key])}. "
                        'Map it there with on_change="rerun" first.'
                    )
        joined_files(files, ours, their_files, map_)


def own_map(state: State, theirs: Map) -> Map:
    """Ours of that name, or a new one."""
    if theirs.name in state.stages:
        raise _stage_error(theirs.name, "here")
    ours = state.find_map(theirs.name)
    if ours is None or not ours.jobs:
        return ours or Map(max(state.maps, default=-1) + 1, theirs.name, theirs.arguments)
    if set(ours.arguments) != set(theirs.arguments):
        raise _differs(ours, f"the arguments, {list(ours.arguments)} here and {list(theirs.arguments)} there")
    if own_version(ours, theirs.versions[theirs.version]) != ours.version:
        raise _differs(ours, differences(ours.versions[ours.version], theirs.versions[theirs.version]))
    return ours


def own_version(ours: Map, version: Version) -> str | None:
    """The id here of that code. A version keeps its id as it comes to track more, so the ids alone don't tell."""
    for stored in sorted(
        ours.versions.values(), key=lambda stored: (stored.id != ours.version, stored.id != version.id)
    ):
        in_both = stored.dependencies.keys() & version.dependencies.keys()
        agrees = all(stored.dependencies[label] == version.dependencies[label] for label in in_both)
        if is_same_code(stored, version) or (stored.id == version.id and agrees):
            return stored.id
    return None


def joined_files(files: Files, ours: Map, their_files: Files, theirs: Map) -> dict[bytes, Found] | None:
    """What the tracked files of both maps held. None if ours knows all of that."""
    if not theirs.tracked:
        return None
    own = read_index(files, ours.tracked.index) if ours.tracked else {}
    other = read_index(their_files, theirs.tracked.index)
    for path in sorted(own.keys() & other.keys()):
        if file := first_difference(path, own[path], other[path]):
            raise _differs(ours, f"the content of the tracked file {os.fsdecode(file)!r}")
    is_known = ours.tracked and other.keys() <= own.keys() and {*theirs.tracked.arguments} <= {*ours.tracked.arguments}
    return None if is_known else other | own


def _differs(map_: Map, what: str) -> ChangedError:
    return ChangedError(
        f"Map {map_.name!r} is not the same in the two registries, so their results can't be mixed. "
        f"What differs: {what}. Remove the map from one of them, or run it again there with the same code and input."
    )


def _stage_error(name: str, where: str) -> RegistryError:
    return RegistryError(
        f"Map {name!r} is a stage {where}, and stages can't be merged: their rows follow from one registry's results. "
        f"Merge a copy from which that map is removed (reg[{name!r}].remove()), then run the script here."
    )
