"""`recheck`: whether calls still give what is stored."""

from collections.abc import Sequence
from typing import Any

from registry.base.errors import RegistryError
from registry.base.units import show_count
from registry.reading.results import with_arguments
from registry.sources import entries
from registry.store.format.ids import IdSet
from registry.store.format.records import read_records
from registry.store.format.result_files import ResultFile, jobs_of, result_files_within
from registry.store.snapshot import Snapshot
from registry.store.store import Store
from registry.values import arrays
from registry.values.duck_types import column_of
from registry.values.identity import identity
from registry.values.labels import label_of
from registry.values.results import ResultReader, ResultWriter
from registry.values.table import Table
from registry.worker.replay import replay

_WRITES = (entries.WRITTEN, entries.APPENDED, entries.DELETED)


def recheck(store: Store, snapshot: Snapshot, jobs: IdSet) -> Table:
    _check_harmless(store, result_files_within(snapshot.result_files, jobs))
    ids = [job_id for map_ in snapshot.state.maps.values() for job_id in map_.jobs & jobs]
    arguments, same, stored, now = [], [], [], []
    for job_id, (given, old) in zip(ids, with_arguments(store.files, snapshot, jobs, None), strict=True):
        try:
            new = _as_stored(replay(store, job_id, in_new_folder=True))
        except RegistryError:
            raise
        except Exception as error:
            is_same, text = False, f"{type(error).__name__}: {error}"
        else:
            is_same, text = identity(new) == identity(old), label_of(new)
        arguments.append(given)
        same.append(is_same)
        stored.append(label_of(old))
        now.append(text)
    names = dict.fromkeys(name for given in arguments for name in given)
    values = {name: [given.get(name) for given in arguments] for name in names}
    values = {f"argument_{name}" if name in ("same", "stored", "now") else name: own for name, own in values.items()}
    columns = {"job_id": arrays.integers(ids), **{name: _shown(own) for name, own in values.items()}}
    columns |= {"same": arrays.booleans(same), "stored": arrays.texts(stored), "now": arrays.texts(now)}
    return Table._exact(arrays.table_of(columns), values)


def _check_harmless(store: Store, result_files: Sequence[ResultFile]) -> None:
    if once := jobs_of(each for each in result_files if each.ran_once):
        raise RegistryError(
            f"{show_count(len(once), 'job')} ran under run_once, such as job {once.start}, so recheck won't call them "
            "again. Leave them out with where()."
        )
    for result_file in (each for each in result_files if entries.OWN in each.columns):
        for table in read_records(store.files, result_file, None, ["job_id", entries.OWN]):
            for row in table.to_pylist():
                for entry in map(entries.Entry.decode, row.get(entries.OWN) or ()):
                    if entry.kind in _WRITES:
                        raise RegistryError(
                            f"Job {row['job_id']} wrote {entry.path.decode(errors='replace')!r}, and recheck would "
                            "write it again. Leave such jobs out with where(), or let them write in current_job().dir."
                        )


def _as_stored(value: Any) -> Any:
    """As it would come back from the registry."""
    objects: dict[str, bytes] = {}

    def put(data: bytes) -> str:
        objects[name := str(len(objects))] = data
        return name

    writer = ResultWriter(put)
    return ResultReader(objects.__getitem__).values(arrays.table_of(writer.columns([writer.capture(value)], None)))[0]


def _shown(values: list[Any]) -> Any:
    kinds = set(map(type, values)) - {type(None)}
    are_small_ints = kinds == {int} and all(abs(each or 0) < 2**63 for each in values)
    if are_small_ints or kinds in ({bool}, {float}, {str}):
        return column_of(values, kinds.pop())
    return arrays.texts(list(map(label_of, values)))
