"""The tables that a query can name, `results` and `jobs`, for a selection of one snapshot."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Protocol

from registry.base.errors import QueryError, warn
from registry.query.quoting import identifier, refuse, sql_names, text
from registry.query.session import Session
from registry.query.tables import clashes, objects, sources
from registry.query.tables.columns import ValueColumn
from registry.query.tables.fields import Fields
from registry.query.tables.outcomes import MapRecords, Wanted
from registry.store.format.ids import IdSet
from registry.store.format.maps import Map
from registry.store.format.result_files import ResultFile, result_files_within
from registry.store.snapshot import Snapshot
from registry.values.names import (
    ARGUMENT,
    FIELDS,
    FRAME,
    IDENTITY,
    KEY,
    MAX_COLUMNS,
    RESULT,
    SPENT_PREFIX,
    WIDE,
    column_name,
    escape,
    is_fields,
    parse_column,
    split_column,
    unescape,
)

WARNINGS, SPENT = "job_warnings", "job_spent"
HIDDEN = (WARNINGS, SPENT)  # a table has them only in a query that names them
FACTS = {
    "job_attempts": "coalesce(job_attempts, 1)",
    "job_started": "timezone('UTC', make_timestamp(job_started))",
    "job_seconds": "job_nanos / 1e9",
    **{name: name for name in ("job_host", "job_chunk", "job_version", "job_error_kind", "job_error", "job_traceback")},
}
_COLUMN_OF = {"job_started": "job_started", "job_seconds": "job_nanos", "job_chunk": "job_chunk"}
_TEXTS = ("job_map", "job_state", "job_host", "job_version", "job_error_kind", "job_error", "job_traceback")
_NUMBERS = ("job_id", "job_attempts", "job_started", "job_nanos", "job_chunk", "job_rows")
# Gives every job_* column its type, also where no file has it.
_NO_ROWS = "SELECT {}, NULL::VARCHAR[] AS job_warnings WHERE false".format(
    ", ".join([*(f"NULL::VARCHAR AS {name}" for name in _TEXTS), *(f"NULL::BIGINT AS {name}" for name in _NUMBERS)])
)


class TableSource(Protocol):
    maps: list[Map]

    def warnings(self) -> str: ...

    def spent(self) -> str: ...

    def argument_rows(self) -> str: ...

    def fields_table(self, argument: str) -> str: ...

    def argument_aliases(self) -> dict[str, ValueColumn]: ...

    def refuse_if_ambiguous(self, column: ValueColumn) -> None: ...


@dataclass
class SqlTable:
    selection: TableSource
    first: list[str]  # job_* columns that `rows` have as they are shown
    values: list[ValueColumn]
    last: Mapping[str, str]  # further job_* columns, with their SQL
    rows: Callable[[Wanted], str]  # SQL for the physical columns
    order: str
    hidden: tuple[str, ...] = ()
    select: str = ""  # the view, once it is made
    aliases: list[ValueColumn] = field(default_factory=list)  # those of `values` that stars leave out

    def add_aliases(self, names: set[str]) -> None:
        """Each `argument_NAME` among the names that a query uses."""
        firsts = {name.partition(".")[0] for name in names}  # a key of `by` is one name, until its column is known
        self.aliases = [column for name, column in self.selection.argument_aliases().items() if name in firsts]
        self.values += self.aliases

    def put_in_order(self, session: Session, name: str) -> None:
        """Give the view its rows in job order, which costs a sort."""
        session.view(name, f"{self.select} ORDER BY {self.order}")


def create_tables(
    session: Session,
    tables: Mapping[str, SqlTable],
    is_named: Callable[[str], bool] = lambda name: True,
    *,
    with_cells: bool = False,
) -> set[str]:
    """Make a view of each, with the columns that a query `is_named` to use. Returns the physical columns they read.

    `with_cells` gives open columns their physical ones too.
    """
    used = {name: [column for column in table.values if is_named(column.name)] for name, table in tables.items()}
    pickled = {
        (map_.number, argument): (map_, argument)
        for name, columns in used.items()
        for column in filter(_is_shown, columns)
        for role, argument, tag in map(split_column, column.physical)
        if role == ARGUMENT and tag == "pickle"
        for map_ in tables[name].selection.maps
    }
    first_pickles, read = objects.first_pickles(session, pickled.values()), set()
    for name, table in tables.items():
        joins, replaced = _lookups(table, used[name], first_pickles)
        makers = {WARNINGS: table.selection.warnings, SPENT: table.selection.spent}
        last = {**table.last, **{name: makers[name]() for name in table.hidden}}
        shown = {fact: sql for fact, sql in last.items() if fact not in _COLUMN_OF or is_named(fact)}
        wanted = Wanted(_arguments_of(used[name]), tuple(_COLUMN_OF[fact] for fact in shown if fact in _COLUMN_OF))
        selected = [
            *table.first,
            *(column.select(replaced, with_cells=with_cells and column.is_read_whole) for column in used[name]),
            *(f"{sql} AS {fact}" for fact, sql in shown.items()),
        ]
        table.select = f"SELECT {', '.join(selected)} FROM ({table.rows(wanted)}){joins}"
        session.columns += [*table.first, *(column.name for column in table.values), *last]
        session.refusals |= {each.name: each.refusal for each in used[name] if _is_shown(each) and each.refusal}
        session.view(name, table.select)
        for column in used[name]:
            skips_pickles = not _is_shown(column) and not column.is_argument and not column.is_mixed
            read |= {sources.as_stored(each) for each in column.physical if not (skips_pickles and "-pickle" in each)}
    return read


def _arguments_of(columns: Iterable[ValueColumn]) -> frozenset[str]:
    physical = (split_column(each) for column in columns for each in column.physical)
    return frozenset(each.name for each in physical if each.role == ARGUMENT)


def _is_shown(column: ValueColumn) -> bool:
    return column.is_read_whole or not column.is_open


def _lookups(table: SqlTable, columns: list[ValueColumn], first_pickles: str | None) -> tuple[str, dict[str, str]]:
    """Joins that bring the hidden columns of arguments and the first pickle of equal objects; SQL for those pickles."""
    joins: list[str] = []
    hidden, replaced = [], {}
    for column in columns:
        is_replaced = bool(first_pickles) and _is_shown(column) and column.has_objects
        if column.is_open or is_replaced:
            hidden += [each for each in column.physical if not sources.is_in_rows(each) and not is_fields(each)]
        for role, name in dict.fromkeys(split_column(each)[:2] for each in column.physical):
            key, pickle, outline = (column_name(role, name, tag) for tag in (IDENTITY, "pickle", FIELDS))
            if key not in column.physical or role == FRAME:
                continue
            if role == ARGUMENT and column.is_open and outline in column.physical:
                renamed = f"SELECT * EXCLUDE (job_id) RENAME ({identifier(key)} AS job_identity)"
                alias, fields = f"job_lookup_{len(joins)}", f"{renamed} FROM {table.selection.fields_table(name)}"
                joins.append(f" LEFT JOIN ({fields}) AS {alias} ON {alias}.job_identity = {identifier(key)}")
            if is_replaced and pickle in column.physical:
                alias = f"job_lookup_{len(joins)}"
                joins.append(f" LEFT JOIN {first_pickles} AS {alias} ON {alias}.job_identity = {identifier(key)}")
                replaced[pickle] = f"coalesce({alias}.job_pickle, {identifier(pickle)})"
    if hidden:
        arguments = f"SELECT job_id, {', '.join(map(identifier, hidden))} FROM ({table.selection.argument_rows()})"
        joins.insert(0, f" LEFT JOIN ({arguments}) USING (job_id)")
    return "".join(joins), replaced


class Views:
    def __init__(self, session: Session, snapshot: Snapshot, jobs: IdSet, map_names: Iterable[str] = ()) -> None:
        """`map_names` are maps whose argument columns should be there even if they have no jobs."""
        self.session, self.snapshot, self.jobs = session, snapshot, jobs
        self.maps = [map_ for map_ in snapshot.state.maps.values() if map_.jobs & jobs or map_.name in map_names]
        self.named_rows: Mapping[str, IdSet] = {}  # of the maps whose name does not mean all their jobs
        self._fields_tables: dict[str, str] = {}
        self._made_rows: dict[Wanted, str] = {}

    def create_results(self) -> None:
        """With all its columns, for queries that we don't see."""
        create_tables(self.session, {"results": self.results_table()})

    def create_jobs(self, *, with_facts: bool = True) -> None:
        create_tables(self.session, {"jobs": self.jobs_table(with_facts=with_facts)})

    def results_table(self) -> SqlTable:
        if not self._done_files:
            self.session.refusals[""] = "No job is done yet, so the result's columns are not known."
        order = "job_id, job_row" if self._has_frames else "job_id"
        return SqlTable(self, ["job_id", "job_map"], self._result_columns(), {}, self._result_rows, order)

    def jobs_table(self, *, with_facts: bool = True) -> SqlTable:
        """Without the facts, only the jobs' arguments and states are read, and no file of outcomes."""
        columns = self._columns(self.argument_names, self._arguments.values())
        first = ["job_id", "job_map", "job_state"]
        outdated = self.session.among(self.snapshot.outdated & self.jobs)
        last = {**(FACTS if with_facts else {}), "job_outdated": outdated}
        return SqlTable(self, first, columns, last, partial(self._job_rows, with_facts=with_facts), "job_id")

    def _job_rows(self, wanted: Wanted, *, with_facts: bool) -> str:
        snapshot, rows = self.snapshot, []
        groups = [(state, "", snapshot.in_state(state)) for state in ("new", "queued", "running", "cancelled")]
        groups += [("lost", note.reason, note.jobs) for note in snapshot.losses]
        if with_facts:
            state = "CASE WHEN job_error_kind IS NULL THEN 'done' ELSE 'failed' END"
            selects = (each.select(wanted._replace(origins=True)) for each in self._records(self._result_files))
            rows.append(f"SELECT * REPLACE ({state} AS job_state) FROM ({sources.union([_NO_ROWS, *selects])})")
        else:
            groups += [(state, "", snapshot.in_state(state)) for state in ("done", "failed")]
        for state, reason, jobs in groups:
            facts = f"{text(state)} AS job_state, 0 AS job_attempts"
            if state == "lost":
                facts += f", 'lost' AS job_error_kind, {text(reason)} AS job_error"
            rows += self._parts(jobs & self.jobs, facts)
        return self._padded(rows, wanted)

    @cached_property
    def argument_names(self) -> list[str]:
        return sql_names(dict.fromkeys(name for map_ in self.maps for name in map_.arguments))

    def argument_aliases(self) -> dict[str, ValueColumn]:
        """Each argument as `argument_NAME`, by that name in lower case, unless it is already a column's."""
        taken = {name.lower() for name in (*self.argument_names, *self._keys)}
        names = [clashes.ARGUMENT_PREFIX + name for name in self.argument_names]
        columns = self._columns(names, self._arguments.values())
        return {column.name.lower(): column for column in columns if column.name.lower() not in taken}

    def refuse_if_ambiguous(self, column: ValueColumn) -> None:
        """If it is an argument, and some job returned another value under its name, have any use of it fail."""
        name = dict(zip(self.argument_names, self._arguments, strict=True)).get(column.name)
        if name is None or not (returned := self._keys.get(f"{sources.RENAMED}result_{name}")):
            return
        given, rows = self._arguments[name], self._result_rows(Wanted(frozenset([name])))
        if (identity := column_name(ARGUMENT, name, IDENTITY)) in given:
            identities = f"SELECT job_id, {identifier(identity)} FROM ({self.argument_rows()})"
            rows = f"FROM ({rows}) LEFT JOIN ({identities}) USING (job_id)"
        differs = clashes.differs(ValueColumn(name, given, self), ValueColumn(name, list(returned), self))
        ((job_id,),) = self.session.probe(f"SELECT min(job_id) FROM ({rows}) WHERE {differs}")
        if job_id is not None:
            column.guard = clashes.refusing(column.name, job_id)

    @cached_property
    def _keys(self) -> dict[str, dict[str, None]]:
        """The physical columns of each key of the results, as they are read."""
        found: dict[str, dict[str, None]] = {}
        for number, stored in dict.fromkeys((each.map, name) for each in self._done_files for name in each.columns):
            column = sources.as_read(self.snapshot.state.maps[number], stored)
            if (parsed := parse_column(column)) and parsed.role in (KEY, FRAME):
                found.setdefault(parsed.name, {})[column] = None
        return found

    def warnings(self) -> str:
        """SQL for `job_warnings`, which is null until a job has been called."""
        for result_file in self._result_files:
            if not result_file.has_warnings_recorded:
                raise QueryError(
                    f"Job {result_file.jobs.start} was run in format 1, which has no warnings, so "
                    "job_warnings is not known for it. Leave such jobs out with where(), or reset() and run them again."
                )
        return "CASE WHEN coalesce(job_state, 'done') IN ('done', 'failed') THEN coalesce(job_warnings, []) END"

    def spent(self) -> str:
        """SQL for `job_spent`, with a field for each name that some call of these maps has reported."""
        if not self._spent_columns:
            raise QueryError("No call has reported anything yet, so there is no job_spent. See current_job().spend.")
        fields = (
            f"{identifier(unescape(column.removeprefix(SPENT_PREFIX)))} := {identifier(column)}::DOUBLE"
            for column in self._spent_columns
        )
        return f"struct_pack({', '.join(fields)})"

    @cached_property
    def _spent_columns(self) -> list[str]:
        numbers = {map_.number for map_ in self.maps}
        names = {
            name for each in self.snapshot.result_files if each.spent and each.map in numbers for name in each.spent
        }
        return [SPENT_PREFIX + escape(name) for name in sorted(names)]

    def first_jobs(self, physical: Sequence[str]) -> Mapping[str, int]:
        """For each of these physical columns that some job uses, the first such job."""
        found: dict[str, int] = {}
        arguments = [column for column in physical if split_column(column).role == ARGUMENT]
        for columns in (arguments, [column for column in physical if column not in arguments]):
            if columns:
                rows = self.argument_rows() if columns is arguments else self._result_rows(Wanted())
                firsts = ", ".join(f"min(job_id) FILTER ({identifier(column)} IS NOT NULL)" for column in columns)
                (jobs,) = self.session.probe(f"SELECT {firsts} FROM ({rows})")
                found |= {column: job_id for column, job_id in zip(columns, jobs, strict=True) if job_id is not None}
        return found

    def argument_rows(self) -> str:
        """With all their columns but for fields."""
        by_map = (sources.arguments(self.session, map_, self.jobs & map_.jobs, with_hidden=True) for map_ in self.maps)
        return sources.union([select for selects in by_map for select in selects])

    def fields_table(self, argument: str) -> str:
        """The name of a table that has the fields of an argument's objects, by their identity."""
        if argument not in self._fields_tables:
            self._fields_tables[argument] = objects.fields_table(
                self.session, self.maps, argument, self.argument_rows()
            )
        return self._fields_tables[argument]

    def fields_of(self, column: ValueColumn) -> Fields:
        rows, pickled = [], [each for each in column.physical if split_column(each).tag in ("pickle", "large")]
        for role, name in dict.fromkeys(split_column(each)[:2] for each in pickled):
            if role == ARGUMENT:
                rows.append(f"FROM {self.fields_table(name)}")
                self._require_argument_fields(name)
        if of_results := [each for each in pickled if split_column(each).role != ARGUMENT]:
            self._require_result_fields(column, of_results)
            rows.append(self._result_rows(Wanted(_arguments_of([column]))))

        def elsewhere() -> Fields | None:
            whole = Views(self.session, self.snapshot, IdSet.union(map_.jobs for map_ in self.maps))
            if not whole.jobs - self.jobs:
                return None
            table = whole.jobs_table(with_facts=False) if column.is_argument else whole.results_table()
            columns = [*table.values, *whole.argument_aliases().values()]
            return next((each.fields for each in columns if each.name == column.name), None)

        return Fields(self.session, column.name, column.cells() if rows else {}, sources.union(rows), elsewhere)

    def _require_argument_fields(self, name: str) -> None:
        outline = identifier(column_name(ARGUMENT, name, FIELDS))
        ((job_id,),) = self.session.probe(f"SELECT min(job_id) FROM {self.fields_table(name)} WHERE {outline} IS NULL")
        if job_id is not None:
            raise QueryError(
                f"SQL can't read into {name!r}: job {job_id} has it in format 1, which has no fields. "
                "Run the same map() call again, which supplies them and recomputes nothing."
            )

    def _require_result_fields(self, column: ValueColumn, pickled: list[str]) -> None:
        outlines = [column_name(*split_column(each)[:2], FIELDS) for each in pickled]
        if all(any(map(result_file.columns.get, outlines)) for result_file in self._done_files):
            return  # every job has an outline, so the pickles need not be read
        stored = [identifier(outline) if outline in column.physical else "NULL" for outline in outlines]
        pairs = zip(map(identifier, pickled), stored, strict=True)
        lacking = " OR ".join(f"({pickle} IS NOT NULL AND {outline} IS NULL)" for pickle, outline in pairs)
        rows = self._result_rows(Wanted())
        ((job_id,),) = self.session.probe(f"SELECT min(job_id) FROM ({rows}) WHERE {lacking}")
        if job_id is not None:
            raise QueryError(
                f"SQL can't read into {column.name!r}: job {job_id} has it in format 1, which has no fields. "
                "Read such values with results(), leave those jobs out with where(), or reset() and run them again."
            )

    @cached_property
    def _result_files(self) -> list[ResultFile]:
        within = result_files_within(self.snapshot.result_files, self.jobs)
        return sorted(within, key=lambda result_file: result_file.jobs.start)

    @cached_property
    def _done_files(self) -> list[ResultFile]:
        return [result_file for result_file in self._result_files if result_file.done]

    @property
    def _has_frames(self) -> bool:
        return any("job_rows" in result_file.columns for result_file in self._done_files)

    @cached_property
    def _done_records(self) -> list[MapRecords]:
        return self._records(self._done_files)

    def _result_rows(self, wanted: Wanted) -> str:
        """Made once, since that may take a probe and a file of ids."""
        if wanted not in self._made_rows:
            self._made_rows[wanted] = self._make_result_rows(wanted)
        return self._made_rows[wanted]

    def _make_result_rows(self, wanted: Wanted) -> str:
        # Of a buffer, only the frames with some of these jobs are read, and they may lack some of its columns.
        uncertain = [
            sources.as_read(self.snapshot.state.maps[result_file.map], column)
            for result_file in self._done_files
            if result_file.frames
            for column in result_file.columns
            if (parsed := parse_column(column)) and parsed.role != ARGUMENT
        ]
        # Leaving out failures by their ids could mean a join; by their kind it is a plain filter.
        records = self._padded([each.select(wanted) for each in self._done_records], wanted, uncertain)
        rows = f"FROM ({records}) WHERE job_error_kind IS NULL"
        return f"SELECT *, unnest(range(coalesce(job_rows, 1))) AS job_row FROM ({rows})" if self._has_frames else rows

    def _records(self, result_files: Sequence[ResultFile]) -> list[MapRecords]:
        by_map = (
            (map_, [result_file for result_file in result_files if result_file.map == map_.number])
            for map_ in self.maps
        )
        return [MapRecords(self.session, map_, own) for map_, own in by_map if own]

    def _parts(self, jobs: IdSet, facts: str) -> list[str]:
        return [
            f"SELECT *, {text(map_.name)} AS job_map, {facts} FROM ({select})"
            for map_ in self.maps
            for select in sources.arguments(self.session, map_, jobs & map_.jobs)
        ]

    def _padded(self, rows: list[str], wanted: Wanted, more: Iterable[str] = ()) -> str:
        """With every column of the wanted arguments, also those of jobs that aren't among these rows."""
        columns = (column for name in self._arguments if name in wanted.arguments for column in self._arguments[name])
        names = filter(sources.is_in_rows, columns)
        nulls = [f"NULL AS {identifier(column)}" for column in dict.fromkeys([*names, *more, *self._spent_columns])]
        return sources.union([_NO_ROWS, *([f"SELECT {', '.join(nulls)} WHERE false"] if nulls else []), *rows])

    def _columns(self, names: Iterable[str], physical: Iterable[Iterable[str]]) -> list[ValueColumn]:
        return [ValueColumn(name, list(columns), self) for name, columns in zip(names, physical, strict=True)]

    @cached_property
    def _arguments(self) -> dict[str, list[str]]:
        """The physical columns of each argument."""
        found: dict[str, dict[str, bool]] = {name: {} for map_ in self.maps for name in map_.arguments}
        for part in (part for map_ in self.maps for part in map_.parts if part.jobs & self.jobs):
            is_whole = not part.jobs - self.jobs
            for column in part.columns:
                if (parsed := parse_column(column)) and not is_fields(column):
                    found[parsed.name][column] = found[parsed.name].get(column, False) or is_whole
        # Where a name has several types, only those count that a selected job has.
        visible = [list(filter(sources.is_visible, columns)) for columns in found.values()]
        unsure = [c for columns in visible if len(columns) > 1 for c in columns if not found[split_column(c).name][c]]
        unused = set(unsure) - self.first_jobs(unsure).keys()
        used = {name: [column for column in columns if column not in unused] for name, columns in found.items()}
        for name, columns in used.items():
            if column_name(ARGUMENT, name, IDENTITY) in columns:
                columns += objects.field_columns(self.maps, name)
        return used

    def _result_columns(self) -> list[ValueColumn]:
        sure: dict[tuple[int, str], bool] = {}  # by map and column: whether a selected job certainly uses it
        hidden: dict[str, None] = {}
        for result_file in self._done_files:
            map_ = self.snapshot.state.maps[result_file.map]
            for column, is_full in result_file.columns.items():
                if column.startswith((ARGUMENT, "job_")):
                    continue
                if sources.is_visible(name := sources.as_read(map_, column)):
                    sure[map_.number, name] = sure.get((map_.number, name), False) or is_full or result_file.is_whole
                else:
                    hidden[name] = None
        wide = _wide_maps(sure)
        sure = {key: value for key, value in sure.items() if key[0] not in wide}
        unsure = {column for _, column in sure} - {column for (_, column), value in sure.items() if value}
        unused = unsure - self.first_jobs(sorted(unsure)).keys()
        used = dict.fromkeys(column for _, column in sure if column not in unused)
        owners = {split_column(column)[:2] for column in used}
        # One map's key can be another's argument, as when maps are chained. They then share a column.
        found = {name: list(columns) for name, columns in self._arguments.items()}
        for column in (*used, *(column for column in hidden if split_column(column)[:2] in owners)):
            role, name, _ = split_column(column)
            found.setdefault("result" if role == RESULT else name, []).append(column)
        if not self._done_files or wide:
            found.setdefault("result", [])
        count = len(self.argument_names)
        wanted = [name.removeprefix(sources.RENAMED) for name in found][count:]
        names = sql_names(wanted, self.argument_names)
        if renamed := [f"{old!r} is {new!r}" for old, new in zip(wanted, names, strict=True) if old != new]:
            warn(f"SQL ignores the case of names and needs them distinct, so in `results` {', '.join(renamed)}.")
        columns = self._columns([*self.argument_names, *names], found.values())
        if wide:
            self._refuse_wide(columns[count:], wide)
        return columns

    def _refuse_wide(self, columns: list[ValueColumn], wide: set[int]) -> None:
        names = [self.snapshot.state.maps[number].name for number in sorted(wide)]
        reason = self.session.refusals[""] = (
            f"The results of map {names[0]!r} have more than {MAX_COLUMNS:,} distinct keys, so SQL does not make "
            "columns of them. Read them with results(), or return a data frame with a row for each key."
        )

        def guard(sql: str) -> str:
            if len(names) == len(self.maps):
                return refuse(reason)
            failure = f"error({text('batchreg: ' + reason)})"
            return f"CASE WHEN job_map IN ({', '.join(map(text, names))}) THEN {failure} ELSE {sql} END"

        for column in columns:
            column.guard = guard


def _wide_maps(columns: Iterable[tuple[int, str]]) -> set[int]:
    keys: dict[int, set[str]] = {}
    wide = set()
    for number, column in columns:
        role, name, tag = split_column(column)
        if role != RESULT:
            keys.setdefault(number, set()).add(name)
        elif tag == WIDE:
            wide.add(number)
    return wide | {number for number, names in keys.items() if len(names) > MAX_COLUMNS}
