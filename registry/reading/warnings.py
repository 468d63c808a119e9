"""The warnings that calls gave, and those that we give of what calls changed."""

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from registry.base.errors import warn
from registry.base.units import show_count
from registry.store.format.ids import IdSet
from registry.store.format.result_files import ResultFile
from registry.store.snapshot import Snapshot
from registry.store.storage.files import Files, side_by_side

if TYPE_CHECKING:
    import pyarrow as pa

_COLUMN = "job_warnings"
_NUMBER = r"0x[0-9a-f]+|-?[0-9]+(?:\.[0-9]+)?(?:e[+-]?[0-9]+)?"
_MOST_CAUSES = 1000  # of one table of records; a message that names each job's file would otherwise fill the memory
_warned: set[tuple[str, str]] = set()  # the registry and the sentence


class WarningCause(NamedTuple):
    """Warnings of one map that differ only in their numbers. The job and its message are an example."""

    jobs: int
    map: str
    job_id: int
    message: str

    def __str__(self) -> str:
        return f"{show_count(self.jobs, 'job')}, such as job {self.job_id}: {self.message}"


class _Tally(NamedTuple):
    cause: str
    jobs: int
    job_id: int
    message: str


class WarningCounter:
    """It remembers what it has read, so that counting again and again during a run reads only what is new."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._known: dict[tuple[str, IdSet], list[_Tally]] = {}

    def causes(self, snapshot: Snapshot, jobs: IdSet) -> list[WarningCause]:
        """The commonest first. Files of quiet calls are not opened."""
        wanted = {
            (result_file.file["path"], own): result_file
            for result_file in snapshot.result_files
            if _COLUMN in result_file.columns and (own := result_file.jobs & jobs)
        }
        unread = [key for key in wanted if key not in self._known]
        read = side_by_side(lambda key: self._read(wanted[key], key[1]), unread)
        self._known = {key: self._known.get(key, []) for key in wanted} | dict(zip(unread, read, strict=True))
        counts = Counter[tuple[int, str]]()
        examples: dict[tuple[int, str], tuple[int, str]] = {}
        for key, result_file in wanted.items():
            for tally in self._known[key]:
                cause, example = (result_file.map, tally.cause), (tally.job_id, tally.message)
                counts[cause] += tally.jobs
                examples[cause] = min(example, examples.get(cause, example))
        maps = snapshot.state.maps
        found = [WarningCause(count, maps[cause[0]].name, *examples[cause]) for cause, count in counts.items()]
        return sorted(found, key=lambda cause: (-cause.jobs, cause.job_id, cause.message))

    def _read(self, result_file: ResultFile, jobs: IdSet) -> list[_Tally]:
        from registry.store.format.records import read_records

        tables = read_records(self._files, result_file, jobs, ["job_id", _COLUMN])
        return [tally for table in tables if _COLUMN in table.column_names for tally in _tallies(table)]


def _tallies(table: "pa.Table") -> list[_Tally]:
    import pyarrow.compute as pc

    from registry.values.arrays import number, whole

    lists = whole(table[_COLUMN])
    messages, rows = pc.list_flatten(lists), pc.list_parent_indices(lists)
    distinct = messages.dictionary_encode()
    causes = pc.replace_substring_regex(distinct.dictionary, _NUMBER, "#").dictionary_encode()
    cause_of_message = causes.indices.take(distinct.indices).cast("int64")
    # A job counts once for a cause, however many of its messages have that cause.
    pairs = pc.add(pc.multiply(cause_of_message, number(len(table))), rows).unique()
    found, counts = pc.divide(pairs, number(len(table))).value_counts().flatten()
    commonest = pc.array_sort_indices(counts, order="descending")[:_MOST_CAUSES]
    found, counts = found.take(commonest), counts.take(commonest)
    firsts = pc.index_in(found, cause_of_message)
    columns = causes.dictionary.take(found), counts, table["job_id"].take(rows.take(firsts)), messages.take(firsts)
    return [_Tally(*row) for row in zip(*(column.to_pylist() for column in columns), strict=True)]


def changed_consts(snapshot: Snapshot, jobs: IdSet) -> list[str]:
    """A sentence for each const and global of a map that has results among these jobs."""
    changed = {
        (result_file.map, name)
        for result_file in snapshot.result_files
        if result_file.changed_consts and result_file.jobs & jobs
        for name in result_file.changed_consts
    }
    return [
        f"Calls of the map {snapshot.state.maps[number].name!r} changed the {_label(name)}, so a result may depend on "
        "which calls ran before it in the same process. Unless it is only a cache or scratch space, change a copy."
        for number, name in sorted(changed)
    ]


def _label(name: str) -> str:
    return f"const {name!r}" if name.isidentifier() else name


def warn_of_changed_consts(registry: str, snapshot: Snapshot, jobs: IdSet) -> None:
    """Once in a process, however often it waits."""
    for sentence in changed_consts(snapshot, jobs):
        if (registry, sentence) not in _warned:
            _warned.add((registry, sentence))
            warn(sentence)
