"""A map's code, const and seeding, and what happens when they change."""

import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from registry.base import secrets
from registry.base.errors import DamageError, suggest
from registry.base.units import to_count
from registry.freezing.describe.outside import ORDER
from registry.freezing.describe.reach import ASSUMPTIONS, NAMED_BY_ARGUMENT
from registry.freezing.freeze import FrozenCode
from registry.sources import libraries, variables
from registry.sources.places import Ignored
from registry.store.format.maps import Map, Version
from registry.store.snapshot import Snapshot
from registry.store.store import Store


def make_version(
    frozen: FrozenCode, call: str, names: Sequence[str], seed: Any, seed_by: Any, ignored: Sequence[str]
) -> Version:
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
    sources = frozen.outside.sources
    key = _hash([*sorted(dependencies.items()), *sorted(sources.items())])
    version = Version(key, dependencies, frozen.stamp, {}, call, tuple(names), seed, seed_by)
    return replace(version, sources=sources, ignored=tuple(ignored))


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def recognise(version: Version, frozen: FrozenCode, map_: Map) -> Version:
    """The version under the id of a stored one that it equals, in all that the stored one tracked."""
    if version.seed_by:  # by the names that the seeds go by
        first_names = sorted(map(map_.shape.first_name, version.seed_by))
        version = replace(version, dependencies=version.dependencies | {"seed_by": str(first_names)})
    not_of_code = {label: digest for label, digest in version.dependencies.items() if label not in frozen.dependencies}
    unconcealed = replace(version, dependencies=version.dependencies | frozen.unconcealed_dependencies)
    for stored in sorted(map_.versions.values(), key=lambda stored: stored.id != map_.version):
        if is_same_code(stored, version) or is_same_code(stored, unconcealed):
            return _as_stored(version, stored)
        if _is_of_format_1(stored) and stored.dependencies == frozen.format_1_dependencies | not_of_code:
            return replace(version, id=stored.id)
    while version.id in map_.versions:  # taken by other code, which has come to track more than its id says
        version = replace(version, id=_hash(version.id))
    return version


def _as_stored(version: Version, stored: Version) -> Version:
    """What is ignored keeps the digest that it had, so that a change shows if it is no longer ignored."""
    is_ignored = Ignored(version.ignored).has_label

    def merged(old: dict[str, str], new: dict[str, str]) -> dict[str, str]:
        return old | {label: digest for label, digest in new.items() if not is_ignored(label)}

    dependencies = merged(stored.dependencies, version.dependencies)
    sources = version.sources if stored.sources is None else merged(stored.sources, version.sources or {})
    return replace(version, id=stored.id, dependencies=dependencies, sources=sources)


def is_same_code(old: Version, new: Version) -> bool:
    return not _changed_labels(old, new)


def is_edited(old: Version, new: Version) -> bool:
    """Whether they differ in more than libraries, variables and the order of dicts."""
    return not is_same_code(replace(old, sources=None), new)


def version_to_store(
    store: Store, snapshot: Snapshot, map_: Map, version: Version, frozen: FrozenCode, *, adds_work: bool
) -> Version | None:
    """The version with its code written, or None if the stored one will do.

    Values can differ where we count no change, as in the order of a dict. Jobs that are still to be submitted must get
    what this `map` was given. But a pickle can differ on each run, and a finished script must write nothing.
    """
    stored = map_.versions.get(version.id)
    tracked: dict[str, Any] = {"dependencies": version.dependencies, "sources": version.sources}
    if stored and stored.code and replace(stored, code={}, **tracked) == version:
        has_work = bool(map_.jobs - snapshot.done - snapshot.pending)
        if adds_work or has_work:
            will_do = stored.code["bundle"] == frozen.bundle_name and replace(stored, **tracked) == stored
        else:  # for the sake of a later reset
            will_do = stored.code.get("settings") == frozen.settings.digest
        if will_do and ("secrets" in stored.code or not frozen.has_secrets):
            return None
    return replace(
        version,
        code=frozen.store(store.objects)
        | {"root": store.files.url, "plain": frozen.outside.is_plain}
        | _facts(stored, frozen),
    )


def _facts(stored: Version | None, frozen: FrozenCode) -> dict[str, Any]:
    """For `info` and for errors. Nothing is decided by them."""
    if stored and "time" in stored.code:
        return {key: stored.code[key] for key in ("time", "git", "functions", "const")}
    from registry.values.labels import label_of

    const = {
        name: secrets.current().hide_in_excerpt(label_of(secrets.conceal(each))) for name, each in frozen.const.items()
    }
    return {"time": time.time(), "git": _git_commit(), "functions": frozen.outside.functions, "const": const}


def _git_commit() -> str:
    import subprocess

    if any((folder / ".git").exists() for folder in (Path.cwd(), *Path.cwd().parents)):
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(["git", "rev-parse", "HEAD"], stderr=subprocess.DEVNULL, text=True).strip()
    return ""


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
    changed = [label for label in labels if old.dependencies.get(label) != new.dependencies.get(label)]
    if old.sources is not None and new.sources is not None:
        # A variable that is not set has no label. Any other label comes or goes only with a change of the code.
        in_both = old.sources.keys() & new.sources.keys()
        others = (label for label in new.sources | old.sources if label in in_both or label.startswith(variables.LABEL))
        changed += [label for label in others if old.sources.get(label) != new.sources.get(label)]
    is_ignored = Ignored(new.ignored).has_label
    return [label for label in changed if not is_ignored(label)]


def differences(old: Version, new: Version) -> str:
    labels, words = _changed_labels(old, new), []
    for label in labels:
        if label.startswith(libraries.LABEL) and old.sources and new.sources:
            words.append(f"{label} (from {old.sources[label]} to {new.sources[label]})")
        elif not label.endswith(ORDER):
            words.append(label)
        elif set(labels) <= set(new.sources or ()):  # or it is only that its content has changed
            words.append(f"the order of a dict in {label.removesuffix(ORDER)} (sort it, if its order can vary)")
    before = old.code.get("functions", {})
    edited = [name for name, digest in new.code.get("functions", {}).items() if before.get(name, digest) != digest]
    names = {name for label in labels for name in label.partition(" ")[2].split(".")}
    words += [f"function {name}" for name in edited if name.rpartition(".")[2] not in names]
    return ", ".join(words[:8]) + (f" and {len(words) - 8} more" if len(words) > 8 else "")
