"""`info`: what a registry holds and what that was made from, for whoever finds it later. It runs none of its code."""

import datetime
import os
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from registry.base.errors import RegistryError
from registry.base.terminal import printable
from registry.base.units import show_count
from registry.define.seen import SeenFiles
from registry.freezing.thaw import source_texts
from registry.query.quoting import identifier
from registry.query.session import Session
from registry.query.tables.views import Views, create_tables
from registry.sources import libraries, variables
from registry.store.format.ids import IdSet
from registry.store.format.maps import Map, Version
from registry.store.format.result_files import jobs_of, result_files_within
from registry.store.snapshot import Snapshot
from registry.store.store import Store
from registry.values.labels import readable
from registry.worker.job import runnable

_MOST_VALUES = 8
_MOST_FILES = 12  # that are printed for a version; JSON has all
_SEEDS_KEPT = "An argument was added or renamed. Seeds have stayed as they were, so a fresh registry would draw others."


class Info:
    """Print it. `batchreg info --json` gives the same as data."""

    def __init__(self, store: Store, session: Session, snapshot: Snapshot, jobs: IdSet, stages: Sequence[str]) -> None:
        self._store, self._snapshot = store, snapshot
        maps = (map_ for map_ in snapshot.state.maps.values() if map_.jobs & jobs or map_.name in stages)
        self._maps = [(map_, self._describe(session, map_, map_.jobs & jobs)) for map_ in maps]

    def _describe(self, session: Session, map_: Map, jobs: IdSet) -> dict[str, Any]:
        snapshot, version = self._snapshot, map_.versions[map_.version]
        views = Views(session, snapshot, jobs, [map_.name])
        results = views.results_table().values[len(map_.arguments) :] if jobs & snapshot.done else []
        stage = snapshot.state.stages.get(map_.name)
        const = {label.removeprefix("const "): "?" for label in version.dependencies if label.startswith("const ")}
        has_moved = version.seed is not None and (map_.shape.added or map_.shape.first_names)
        queries = stage.recipe.queries if stage else ()
        return {
            "name": map_.name,
            "jobs": len(jobs),
            "done": len(jobs & snapshot.done),
            "outdated": len(jobs & snapshot.outdated),
            "arguments": _ranges(session, views) if jobs else {name: {} for name in map_.arguments},
            "result_columns": [column.name for column in results],
            "const": const | version.code.get("const", {}),
            "seed": version.seed,
            "seed_by": version.seed_by,
            "seed_note": _SEEDS_KEPT if has_moved else None,
            "queries": [{"sql": each.sql, "by": each.by, "reads": each.above} for each in queries],
            "versions": [self._of_version(map_, each, jobs) for each in map_.versions.values()],
        }

    def _of_version(self, map_: Map, version: Version, jobs: IdSet) -> dict[str, Any]:
        snapshot, code, sources = self._snapshot, version.code, version.sources or {}
        own = (each for each in snapshot.result_files if (each.map, each.version) == (map_.number, version.id))
        result_files = result_files_within(own, jobs & snapshot.done)
        shelved = (each for shelf in snapshot.state.shelves if shelf.map == map_.number for each in shelf.result_files)
        folder = runnable(self._store.files, map_).code["folder"] if map_.versions[map_.version].code else ""
        used = SeenFiles(self._store, snapshot, map_, jobs, folder).present_state(result_files)
        for label, digest in sources.items():
            if (name := label.removeprefix(variables.LABEL)) != label:
                used["variable", name] = variables.digest_now(name) == digest
        made = code.get("time") or min((each.started for each in result_files), default=None)
        return {
            "id": version.id,
            "is_current": version.id == map_.version,
            "made": made and datetime.datetime.fromtimestamp(made, datetime.UTC).isoformat(timespec="seconds"),
            "results": len(jobs_of(result_files)),
            "set_aside": sum(len(each.done) for each in shelved if each.version == version.id),
            "python": code.get("python"),
            "git": code.get("git") or None,
            "libraries": {name: _library(name, sources[libraries.LABEL + name]) for name in _library_names(sources)},
            "used": [{"kind": kind, "name": name, "differs": not is_same} for (kind, name), is_same in used.items()],
        }

    def _as_json(self, *, with_source: bool) -> list[dict[str, Any]]:
        def with_text(map_: Map, version: dict[str, Any]) -> dict[str, Any]:
            return version | {"source": self._source(map_.versions[version["id"]])} if with_source else version

        return [
            facts | {"versions": [with_text(map_, each) for each in facts["versions"]]} for map_, facts in self._maps
        ]

    def _source(self, version: Version) -> dict[str, str]:
        return source_texts(version.code, self._store.objects) if version.code else {}

    def _text(self, *, with_source: bool) -> str:
        maps = ("\n".join(map(printable, _lines(facts))) for facts in self._as_json(with_source=with_source))
        return "\n\n".join(maps) or "There are no maps."

    def __repr__(self) -> str:
        return self._text(with_source=True)

    def _repr_html_(self) -> str:
        from html import escape

        return f"<pre>{escape(repr(self))}</pre>"


def _ranges(session: Session, views: Views) -> dict[str, dict[str, Any]]:
    create_tables(session, {"jobs": views.jobs_table(with_facts=False)})
    found: dict[str, dict[str, Any]] = {}
    for name in views.argument_names:
        found[name], column = {}, identifier(name)
        with suppress(RegistryError):  # SQL can't show every argument
            ((count, least, most),) = session.rows(
                f"SELECT count(DISTINCT {column}), min({column}), max({column}) FROM jobs"
            )
            found[name] = {"distinct": count, "min": readable(least), "max": readable(most)}
            if count <= _MOST_VALUES:
                found[name]["values"] = [
                    readable(v) for (v,) in session.rows(f"SELECT DISTINCT {column} FROM jobs ORDER BY 1")
                ]
    return found


def _library_names(sources: dict[str, str]) -> list[str]:
    return [label.removeprefix(libraries.LABEL) for label in sources if label.startswith(libraries.LABEL)]


def _library(name: str, version: str) -> dict[str, Any]:
    # Finding a plain name imports nothing.
    now = libraries.version_of(name) if name.isidentifier() else ""
    return {"version": version, "now": now or None}


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    outdated = f", {facts['outdated']:,} outdated" if facts["outdated"] else ""
    yield f"{facts['name']}: {show_count(facts['jobs'], 'job')}, {facts['done']:,} done{outdated}"
    for name, known in facts["arguments"].items():
        values = ", ".join(f"{each:.60}" for each in known.get("values", ()))
        if known and not values:
            values = f"{known['distinct']:,} values, from {known['min']:.60} to {known['max']:.60}"
        yield f"  argument {name}: {values}"
    if facts["result_columns"]:
        yield f"  result columns: {', '.join(facts['result_columns'])}"
    yield from (f"  const {name}: {value}" for name, value in facts["const"].items())
    if facts["seed"] is None:
        yield "  not seeded"
    else:
        by = f", by {', '.join(facts['seed_by'])}" if facts["seed_by"] else ""
        yield f"  seed {facts['seed']}{by}. {facts['seed_note'] or ''}".rstrip()
    for query in facts["queries"]:
        grouped = f" by {', '.join(query['by'])}" if query["by"] else ""
        yield f"  query on {', '.join(query['reads'])}: {' '.join((query['sql'] or 'all rows').split())}{grouped}"
    for version in facts["versions"]:
        yield from _version_lines(version)


def _version_lines(version: dict[str, Any]) -> Iterator[str]:
    aside = f", {version['set_aside']:,} set aside" if version["set_aside"] else ""
    made = f", made {version['made']}" if version["made"] else ""
    current = " (current)" if version["is_current"] else ""
    yield f"  version {version['id']}{current}{made}: {show_count(version['results'], 'result')}{aside}"
    software = [f"Python {version['python']}"]
    if version["git"]:
        software.append(f"git {version['git'][:12]}")
    for name, each in version["libraries"].items():
        now = "" if each["now"] == each["version"] else f" (now {each['now'] or 'not installed'})"
        software.append(f"{name} {each['version']}{now}")
    yield f"    {', '.join(software)}"
    used = sorted(version["used"], key=lambda each: not each["differs"])
    for each in used[:_MOST_FILES]:
        differs = " (differs now)" if each["differs"] else ""
        yield f"    {each['kind']} {each['name']}{differs}"
    if rest := used[_MOST_FILES:]:
        yield f"    and {len(rest):,} more, of which {sum(each['differs'] for each in rest):,} differ now"
    for file, text in version.get("source", {}).items():
        yield f"    source of {os.path.basename(file)}:"
        yield from textwrap.indent(text, " " * 6).expandtabs().splitlines()
