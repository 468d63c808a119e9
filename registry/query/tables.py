"""A table that a query can name, and the view that is made of it once it is known what the query asks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from registry.query import objects, sources
from registry.query.columns import ValueColumn
from registry.query.quoting import identifier
from registry.query.session import Session
from registry.store.maps import Map
from registry.values.names import ARGUMENT, FIELDS, FRAME, IDENTITY, column_name, is_fields, split_column

WARNINGS = "job_warnings"


class TableSource(Protocol):
    maps: list[Map]

    def warnings(self) -> str: ...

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
    rows: str  # SQL for the physical columns
    order: str
    has_warnings: bool = False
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
        last = {**table.last, **({WARNINGS: table.selection.warnings()} if table.has_warnings else {})}
        selected = [
            *table.first,
            *(column.select(replaced, with_cells=with_cells and column.is_read_whole) for column in used[name]),
            *(f"{sql} AS {fact}" for fact, sql in last.items()),
        ]
        table.select = f"SELECT {', '.join(selected)} FROM ({table.rows}){joins}"
        session.columns += [*table.first, *(column.name for column in table.values), *last]
        session.refusals |= {each.name: each.refusal for each in used[name] if _is_shown(each) and each.refusal}
        session.view(name, table.select)
        for column in used[name]:
            skips_pickles = not _is_shown(column) and not column.is_argument and not column.is_mixed
            read |= {sources.as_stored(each) for each in column.physical if not (skips_pickles and "-pickle" in each)}
    return read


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
