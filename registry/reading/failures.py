"""What went wrong: failures by cause, and the error for an answer that is not complete."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from registry.base.errors import IncompleteError
from registry.base.terminal import cut_short
from registry.base.units import show_count
from registry.store.format.ids import IdSet
from registry.store.format.result_files import ResultFile
from registry.store.snapshot import STATES, Snapshot
from registry.store.storage.files import Files, side_by_side

if TYPE_CHECKING:
    import pyarrow as pa

_LONGEST_VALUE = 80
_PARTIAL = "partial=True reads only the jobs that are done"
_STDERR_IN_A_LINE = 200  # characters


@dataclass(frozen=True)
class FailureCause:
    """Failures with one exception type and place, or jobs lost for one reason. The rest is of an example."""

    count: int
    map: str
    kind: str
    place: str
    job_id: int
    error: str
    arguments: str
    traceback: str

    @property
    def headline(self) -> str:
        """The error in one line. A program tells what went wrong at the end of its stderr."""
        if not self.error.startswith("ChildProcessError: "):
            return self.error.partition("\n")[0]
        *ending, stderr = self.error.split(": ", 2)
        stderr = " ".join(stderr.split())
        if len(stderr) > _STDERR_IN_A_LINE:
            stderr = "…" + stderr[-_STDERR_IN_A_LINE:]
        return ": ".join([*ending, stderr])

    def __str__(self) -> str:
        return f"{show_count(self.count, 'job')}, such as job {self.job_id} ({self.arguments}): {self.error}"


def causes(
    files: Files, snapshot: Snapshot, jobs: IdSet, most: int | None = None, *, lost: bool = True
) -> list[FailureCause]:
    """The commonest first."""
    tallies: dict[tuple[int, str], tuple[int, int]] = {}
    result_files = [result_file for result_file in snapshot.result_files if result_file.failed & jobs]
    for result_file, counted in zip(
        result_files, side_by_side(lambda result_file: _tally(files, result_file, jobs), result_files), strict=True
    ):
        for place, count, job_id in counted:
            before, first = tallies.get((result_file.map, place), (0, job_id))
            tallies[result_file.map, place] = (before + count, min(first, job_id))
    ranked = [(count, job_id, "") for count, job_id in tallies.values()]
    if lost:
        for note in snapshot.losses:
            for map_ in snapshot.state.maps.values():
                if here := note.jobs & jobs & map_.jobs:
                    ranked.append((len(here), here.start, note.reason))
    ranked.sort(key=lambda entry: (-entry[0], entry[1]))
    return [cause_of(files, snapshot, job_id, count, reason) for count, job_id, reason in ranked[:most]]


def _tally(files: Files, result_file: ResultFile, jobs: IdSet) -> list[tuple[str, int, int]]:
    import pyarrow.compute as pc

    from registry.store.format.records import read_records

    found: list[tuple[str, int, int]] = []
    for table in read_records(files, result_file, result_file.failed & jobs, ["job_id", "job_error_place"]):
        places, counts = table["job_error_place"].value_counts().flatten()
        firsts = table["job_id"].take(pc.index_in(places, table["job_error_place"]))
        found += zip(places.to_pylist(), counts.to_pylist(), firsts.to_pylist(), strict=True)
    return found


def cause_of(files: Files, snapshot: Snapshot, job_id: int, count: int = 1, lost_reason: str = "") -> FailureCause:
    from registry.store.format.records import ERROR_COLUMNS, find_record

    record = {} if lost_reason else find_record(files, snapshot.result_files, job_id, ERROR_COLUMNS)
    return FailureCause(
        count,
        snapshot.state.map_of(job_id).name,
        record.get("job_error_kind", "lost"),
        record.get("job_error_place", "").partition(" at ")[2],
        job_id,
        record.get("job_error", lost_reason),
        show_arguments(files, snapshot, job_id),
        record.get("job_traceback", ""),
    )


def show_arguments(files: Files, snapshot: Snapshot, job_id: int) -> str:
    """As `n=3, p=0.5`. Nothing is unpickled for it."""
    from registry.store.arguments import ArgumentReader
    from registry.values.arrays import columns_of
    from registry.values.decode import PICKLED_TAGS, decode
    from registry.values.names import ARGUMENT, by_name, is_hidden

    map_ = snapshot.state.map_of(job_id)
    ((_, table),) = ArgumentReader(files).windows(map_, IdSet.of([job_id]))
    cells, words = by_name(columns_of(table), ARGUMENT), []
    for name in map_.arguments:
        plain = {
            t: c for t, c in cells[name].items() if t not in PICKLED_TAGS and not is_hidden(t) and not c.null_count
        }
        if plain and (tag := next(iter(plain))).startswith("array:"):
            plain = {"list:int": plain[tag]}  # NumPy need not be installed to look
        value = repr(decode(plain, 1, str)[0]) if plain else _pickled(cells[name])
        words.append(f"{name}={cut_short(value, _LONGEST_VALUE)}")
    return ", ".join(words)


def _pickled(cells: Mapping[str, "pa.Array"]) -> str:
    from registry.values.labels import blob_text

    data = cells["pickle"][0].as_py() if "pickle" in cells else None
    return "a value of over 256 MB" if data is None else blob_text(data)


def errors_table(found: list[FailureCause]) -> "pa.Table":
    from registry.values import arrays

    fields = {"job_map": "map", "job_error_kind": "kind", "job_error": "error", "place": "place"}
    columns = {"count": arrays.integers([cause.count for cause in found])}
    columns |= {name: arrays.texts([getattr(cause, field) for cause in found]) for name, field in fields.items()}
    columns["job_id"] = arrays.integers([cause.job_id for cause in found])
    return arrays.table_of(columns | {"arguments": arrays.texts([cause.arguments for cause in found])})


def incomplete(files: Files, snapshot: Snapshot, jobs: IdSet, instead: str = _PARTIAL) -> IncompleteError:
    counts = {state: len(snapshot.in_state(state) & jobs) for state in STATES if state != "done"}
    listed = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
    lines = [f"{sum(counts.values()):,} of {show_count(len(jobs), 'job')} are not done: {listed}."]
    for cause in causes(files, snapshot, jobs, 1):
        lines += [f"The commonest failure: {cause}", *([cause.traceback.rstrip()] if cause.traceback else [])]
    reasons = dict.fromkeys(note.reason for note in snapshot.cancellations if note.reason and note.jobs & jobs)
    lines += [f"Cancelled: {reason}." for reason in list(reasons)[:3]]
    way_out = "errors() lists the failures, submit() runs them again" if counts["failed"] else "submit() runs them"
    return IncompleteError("\n".join([*lines, f"{way_out}, and {instead}."]))


def not_done(files: Files, snapshot: Snapshot, job_id: int) -> IncompleteError:
    state = next(state for state in STATES if job_id in snapshot.in_state(state))
    reason = next((note.reason for note in snapshot.losses + snapshot.cancellations if job_id in note.jobs), "")
    if state == "failed":
        cause = cause_of(files, snapshot, job_id)
        story = f"({cause.arguments}) failed: {cause.error}\n{cause.traceback.rstrip()}\n"
    else:
        story = f"({show_arguments(files, snapshot, job_id)}) is {state}{': ' if reason else ''}{reason}.\n"
    return IncompleteError(f"Job {job_id} {story}submit() runs it, and results(default=...) puts a value in its place.")
