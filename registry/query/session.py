"""A DuckDB connection that can read one registry's files, and is a polite guest on a login node."""

import os
import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

import duckdb

from registry.base.config import Config
from registry.base.errors import QueryError, RegistryError, damaged, suggest
from registry.base.process import usable_cores
from registry.query.quoting import identifier, text
from registry.store.format.ids import IdSet
from registry.store.storage.files import FileRef, Files, random_name, side_by_side

if TYPE_CHECKING:
    import pyarrow as pa


T = TypeVar("T")

_FETCH_BUDGET = 128 << 20
OF_BOOLEANS = re.compile(r"argument types '(\w+)\(BOOLEAN\)'")
_DAMAGE = re.compile(r"parquet|thrift|snappy|lz4|TProtocolException|magic bytes", re.IGNORECASE)


class Session:
    def __init__(self, files: Files, config: Config, *, is_lent: bool = False) -> None:
        """One that is lent to the user may have cursors that outlive it, so its folder stays, and stays small."""
        self.files, self.folder = files, tempfile.mkdtemp(prefix="batchreg-")
        self._copies = not is_lent and not (files.folder and _is_on_one_device(files.folder, self.folder))
        self.connection = duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
                "temp_directory": os.path.join(self.folder, "spill"),
                "threads": config.duckdb.get("threads", min(4, usable_cores())),
            }
        )
        self._tidy = weakref.finalize(Session if is_lent else self.connection, _remove, self.folder, os.getpid())
        memory = config.duckdb.get("memory") or _modest_memory(self.connection)
        self.connection.execute(f"SET GLOBAL TimeZone = 'UTC'; SET memory_limit = '{memory}B'")
        with suppress(duckdb.InvalidInputException):  # in a notebook without ipywidgets, where it has no bar anyway
            self.connection.execute("SET enable_progress_bar = false")
        self.columns: list[str] = []  # of the views, for suggestions
        self.refusals: dict[str, str] = {}  # why a column can't be used; "" stands for any unknown one
        self.read_columns: set[str] | None = None  # the physical columns of values that answers use, if known
        self.table_hint: Callable[[str], str] = lambda name: ""
        self._unchecked: dict[str, FileRef] = {}
        self._checked: set[str] = set()
        self._temporary = 0
        self._fetched: dict[str, str] = {}
        self._budget = _FETCH_BUDGET
        if files.folder:
            # Through a link, since DuckDB would read a folder named a[1] as a pattern.
            self._root = os.path.join(self.folder, "registry") + "/"
            os.symlink(files.folder, self._root[:-1])
        else:
            from registry.store.storage.remote import duckdb_filesystem

            self._root = "registry://"
            self.connection.register_filesystem(duckdb_filesystem(files))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()
        self._tidy()

    def fetch(self, refs: Iterable[FileRef]) -> None:
        """Queries may read these files. DuckDB checks none, so we do: small ones now, the rest before any answer.

        Small files from elsewhere are kept here, which costs one open each.
        """
        chosen = {}
        for ref in sorted(refs, key=lambda ref: ref["size"]):
            if ref["path"] in self._fetched or ref["path"] in self._checked:
                continue
            if ref["size"] <= min(self._budget, _FETCH_BUDGET // 8):
                chosen[ref["path"]] = ref
                self._budget -= ref["size"]
            else:
                self._unchecked[ref["path"]] = ref

        def fetch_one(ref: FileRef) -> None:
            if not self._copies:
                self.files.check(ref)
                self._fetched[ref["path"]] = self.path_of(ref)
                return
            data, path = b"".join(self.files.checked_blocks(ref)), self.scratch_path()
            try:
                with open(path, "wb") as copy:
                    copy.write(data)
            except OSError:  # no room here; it can be read where it is
                return
            self._fetched[ref["path"]] = path

        side_by_side(fetch_one, chosen.values())

    def check_files(self) -> None:
        """Raises if any byte that an answer may depend on is not as it was written."""
        if self._unchecked:
            from registry.query.checksums import check_files

            check_files(self.files, list(self._unchecked.values()), self.read_columns)
            self._checked.update(self._unchecked)
            self._unchecked.clear()

    def scratch_path(self) -> str:
        return os.path.join(self.folder, f"{random_name()}.parquet")

    def path_of(self, ref: FileRef) -> str:
        return self._fetched.get(ref["path"]) or self._root + ref["path"]

    def scan(self, paths: Sequence[str], *, by_name: bool = False) -> str:
        return f"read_parquet([{', '.join(map(text, paths))}], hive_partitioning = false, union_by_name = {by_name})"

    def among(self, jobs: IdSet, column: str = "job_id") -> str:
        """A condition that holds for these jobs."""
        if (spans := jobs.spans(32)) is not None:
            return (
                "("
                + (" OR ".join(f"{column} BETWEEN {start} AND {stop - 1}" for start, stop in spans) or "false")
                + ")"
            )
        from registry.values.arrays import table_of

        path = self.spool(None, (table_of({"job_id": window.to_arrow()}) for window in jobs.windows(1 << 20)))
        return f"{column} IN (SELECT job_id FROM {self.scan([path])})"

    def spool(self, schema: "pa.Schema | None", tables: Iterable["pa.Table"]) -> str:
        import pyarrow as pa

        from registry.store.storage.parquet import parquet_writer, row_groups

        path, schema = self.scratch_path(), schema or pa.schema([("job_id", pa.int64())])
        with parquet_writer(path, schema) as writer:
            for group in row_groups(tables, schema):
                writer.write_table(group)
        return path

    def view(self, name: str, select: str) -> None:
        self.run(lambda: self.connection.execute(f"CREATE OR REPLACE VIEW {identifier(name)} AS {select}"))

    def keep(self, select: str) -> str:
        """Run a query now, and return the name of a table with its rows."""
        self._temporary += 1
        name = f"job_kept_{self._temporary}"
        self.run(lambda: self.connection.execute(f"CREATE TABLE {name} AS {select}"))
        return name

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        self.check_files()
        return self.probe(query)

    def probe(self, query: str) -> list[tuple[Any, ...]]:
        """Rows that only shape a later query, so the files can be checked once it is known what that reads."""
        return self.run(lambda: self.connection.execute(query).fetchall(), query)

    def table(self, query: str, params: Any = None) -> "pa.Table":
        self.check_files()
        return self.run(lambda: self.connection.sql(query, params=params).to_arrow_table(), query)

    @contextmanager
    def stream(self, query: str, params: Any = None, rows: int = 1 << 16) -> Iterator["pa.RecordBatchReader"]:
        """A reader of Arrow batches. Errors that come while it is read are explained too."""
        self.check_files()
        reader = self.run(lambda: self.connection.sql(query, params=params).to_arrow_reader(rows), query)
        import pyarrow as pa

        def batches() -> Iterator[pa.RecordBatch]:
            try:
                yield from reader
            except (OSError, pa.ArrowException, duckdb.Error) as error:
                raise self._explain(error, query) from None

        with reader:  # one that is left half read would block the connection
            yield pa.RecordBatchReader.from_batches(reader.schema, batches())

    def run(self, action: Callable[[], T], query: str = "") -> T:
        waits = iter(self.files.retry_waits)
        while True:
            try:
                return action()
            except duckdb.Error as error:
                is_stale = "Stale" in str(error) or (self.files.folder and "No files found" in str(error))
                if not is_stale or (wait := next(waits, 1)) >= 1:
                    raise self._explain(error, query) from None
                time.sleep(wait)
            except RuntimeError as error:
                if "interrupted" in str(error).lower():
                    raise KeyboardInterrupt from None
                raise

    def _explain(self, error: Exception, query: str) -> RegistryError:
        message = str(error).replace(self._root, self.files.url + "/")
        if ours := re.search(r"batchreg: (.*)", message):
            return QueryError(ours[1])
        if isinstance(error, duckdb.OutOfMemoryException):
            return RegistryError(f"{message.splitlines()[0]}. Raise `memory` under [duckdb] in batchreg.toml.")
        is_wording = isinstance(error, duckdb.BinderException | duckdb.ParserException | duckdb.CatalogException)
        if not is_wording and (self._root in str(error) or (_DAMAGE.search(message) and not _DAMAGE.search(query))):
            return damaged(f"A file of {self.files.url}", f"is missing or can't be read ({message.splitlines()[0]})")
        for name, reason in self.refusals.items():
            if name and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", query, re.IGNORECASE):
                return QueryError(f"{reason}\n(DuckDB said: {message.splitlines()[0]})")
        if OF_BOOLEANS.search(message):
            return QueryError(f"Cast the boolean to a number, as in stddev(covered::INT). {message.splitlines()[0]}")
        if unknown := re.search(r'Referenced (?:column|table) "?(.+?)"? (was )?not found', message):
            hint = self.refusals.get("") or suggest(unknown[1], self.columns)
            if unknown[1].startswith("job_") and "job_state" not in self.columns:
                hint += " How a job ran is in the table `jobs`, as in SELECT avg(job_seconds) FROM jobs."
            kind = "column or table" if unknown[0].startswith("Referenced table") else "column"
            return QueryError(f"There is no {kind} {unknown[1]!r}. {hint}")
        if unknown := re.search(r'Table with name "?(.+?)"? does not exist', message):
            return QueryError(f"There is no table {unknown[1]!r}. {self.table_hint(unknown[1])}".rstrip())
        return QueryError(f"The query failed. {message}")


def _is_on_one_device(*folders: str) -> bool:
    try:
        return len({os.stat(folder).st_dev for folder in folders}) == 1
    except OSError:  # reading from it will say why
        return False


def _modest_memory(connection: duckdb.DuckDBPyConnection) -> int:
    """A quarter of what we may use, from 256 MB to 4 GB, but never more than DuckDB would take.

    DuckDB takes four fifths, and knows the limits of containers and of Slurm.
    """
    ((setting,),) = connection.execute("SELECT current_setting('memory_limit')").fetchall()
    number, unit = setting.split()
    default = int(float(number) * 1024 ** ("bKMGTP".index(unit[0])))
    return min(default, 4 << 30, max(256 << 20, default * 5 // 16))


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # not from a forked copy
        shutil.rmtree(folder, ignore_errors=True)
