"""A map's code, const and seeding, and what happens when they change."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from registry.base import secrets
from registry.base.errors import ChangedError, DamageError, suggest
from registry.base.units import show_count, to_count
from registry.freezing.describe.reach import ASSUMPTIONS, NAMED_BY_ARGUMENT
from registry.freezing.freeze import FrozenCode
from registry.store.format.ids import IdSet
from registry.store.format.maps import Map, Version
from registry.store.snapshot import Snapshot
from registry.store.store import Store

ON_CHANGE = ("error", "keep", "rerun")
WAYS_OUT = (
    'Pass on_change="rerun" to run them again, on_change="keep" to keep them as they are, '
    "or name= to start a new map beside this one."
)


def make_version(frozen: FrozenCode, call: str, names: Sequence[str], seed: Any, seed_by: Any) -> Version:
    """Without its `code`, which is stored only if it turns out to be needed."""
    if seed is not None:
        seed = to_count(seed, "seed", minimum=0)
    if seed_by is not None:
        seed_by = [seed_by] if isinstance(seed_by, str) else seed_by
        if not isinstance(seed_by, list | tuple):
            raise TypeError(f"seed_by must be a list of the arguments' names, not {seed_by!r}")
        if seed is None:
            raise ValueError("seed_by says which arguments go into the seed, so it needs seed= too")
        for name in seed_by:
            if name not in names:
                raise ValueError(f"seed_by names {name!r}, which is no argument. {suggest(str(name), names)}")
        seed_by = None if set(seed_by) == set(names) else sorted(set(seed_by))
    dependencies = frozen.dependencies | {"seed": str(seed), "seed_by": str(seed_by)}
    if call == "group":
        dependencies["the use of groups"] = "yes"
    return Version(
        _hash(sorted(dependencies.items())), dependencies, frozen.stamp, {}, call, tuple(names), seed, seed_by
    )


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def recognise(version: Version, frozen: FrozenCode, map_: Map) -> Version:
    """The version under the id of a stored one that it equals, in all that the stored one tracked."""
    not_of_code = {label: digest for label, digest in version.dependencies.items() if label not in frozen.dependencies}
    unconcealed = replace(version, dependencies=version.dependencies | frozen.unconcealed_dependencies)
    for stored in sorted(map_.versions.values(), key=lambda stored: stored.id != map_.version):
        if is_same_code(stored, version) or is_same_code(stored, unconcealed):
            return replace(version, id=stored.id, dependencies=stored.dependencies | version.dependencies)
        if _is_of_format_1(stored) and stored.dependencies == frozen.format_1_dependencies | not_of_code:
            return replace(version, id=stored.id)
    while version.id in map_.versions:  # taken by other code, which has come to track more than its id says
        version = replace(version, id=_hash(version.id))
    return version


def is_same_code(old: Version, new: Version) -> bool:
    return not _changed_labels(old, new)


def version_to_store(
    store: Store, snapshot: Snapshot, map_: Map, version: Version, frozen: FrozenCode, *, adds_work: bool
) -> Version | None:
    """The version with its code written, or None if the stored one will do.

    Values can differ where we count no change, as in the order of a dict. Jobs that are still to be submitted must get
    what this `map` was given. But a pickle can differ on each run, and a finished script must write nothing.
    """
    stored = map_.versions.get(version.id)
    if stored and stored.code and replace(stored, code={}, dependencies=version.dependencies) == version:
        has_work = bool(map_.jobs - snapshot.done - snapshot.pending)
        if adds_work or has_work:
            will_do = stored.code["bundle"] == frozen.bundle_name and stored.dependencies == version.dependencies
        else:  # for the sake of a later reset
            will_do = stored.code.get("settings") == frozen.settings.digest
        if will_do and ("secrets" in stored.code or not frozen.has_secrets):
            return None
    return replace(version, code=frozen.store(store.objects) | {"root": store.files.url})


def without_secrets(store: Store, map_: Map, version: Version, frozen: FrozenCode) -> list[Version]:
    """The earlier versions whose code may hold a secret, without that code, which nothing runs any more."""

    def may_hold_one(code: dict[str, Any]) -> bool:
        if not code or "secrets" in code:
            return False
        if frozen.has_secrets:  # then it may have an earlier value, which we can't look for
            return True
        with suppress(DamageError):
            return bool(secrets.current() and secrets.current().name_in(bytes(store.objects.get(code["bundle"]))))
        return False

    earlier = (each for each in map_.versions.values() if each.id != version.id)
    return [replace(each, stamp="", code={}) for each in earlier if may_hold_one(each.code)]


def _is_of_format_1(stored: Version) -> bool:
    return "settings" not in stored.code


def _changed_labels(old: Version, new: Version) -> list[str]:
    in_both = old.dependencies.keys() & new.dependencies.keys()
    optional = NAMED_BY_ARGUMENT, ASSUMPTIONS
    labels = (
        label for label in new.dependencies | old.dependencies if label in in_both or not label.endswith(optional)
    )
    return [label for label in labels if old.dependencies.get(label) != new.dependencies.get(label)]


def differences(old: Version, new: Version) -> str:
    labels = _changed_labels(old, new)
    return ", ".join(labels[:8]) + (f" and {len(labels) - 8} more" if len(labels) > 8 else "")


def to_rerun(snapshot: Snapshot, map_: Map, version: Version, on_change: str) -> IdSet:
    """The jobs that a change of code resets. Raises if the user has not said what a change should do."""
    is_settled = on_change == "keep" or (on_change == "error" and map_.version == version.id)
    if is_settled or map_.versions.keys() <= {version.id}:
        return IdSet()  # without a look at each result file, of which a map that grows in rounds has many
    others = {key: jobs for key, jobs in snapshot.by_version(map_.number).items() if key != version.id}
    jobs = IdSet.union(others.values())
    if on_change == "rerun":
        failed = (
            result_file.failed
            for result_file in snapshot.result_files
            if result_file.map == map_.number and result_file.version != version.id
        )
        return IdSet.union([jobs, *failed])
    if jobs:
        old = map_.versions[map_.version if map_.version in others else next(iter(others))]
        raise ChangedError(
            f"Map {map_.name!r} has {show_count(len(jobs), 'job')} done, queued or running with other code. "
            f"What changed: {differences(old, version)}. {WAYS_OUT}"
        )
    # A worker that has not yet heard of a cancel could still bring results of the old code.
    stale = (
        map_plan.jobs & run.unrecorded & snapshot.cancelled
        for run in snapshot.runs.values()
        for map_plan in run.submission.map_plans
        if map_plan.map == map_.number and map_plan.version.id != version.id and not run.submission.options.run_once
    )
    return IdSet.union(stale)
