"""A column that SQL shows for an argument or a result, made of the physical columns that store its values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Protocol

from registry.query.quoting import coalesce, identifier, refuse, text
from registry.query.session import Session
from registry.query.tables import sql_types
from registry.query.tables.fields import Fields
from registry.values.names import (
    ARGUMENT,
    FIELDS,
    FRAME,
    IDENTITY,
    SCALAR,
    FieldPath,
    is_hidden,
    path_word,
    split_column,
)

VALUE = "job_value"  # the first member of an open column: what SQL shows of it otherwise
CELL = "job_cell:"  # begins the names of the members that hold its physical columns
TOKEN = "job_token"  # the member of an open field that stands for a value which its cells can't hold

_TOLD_BY_SQL = ("bool", "int", "float", "str", "bytes", "date", "time", "datetime")
_PICKLES = ("pickle", "large")


class JobSource(Protocol):
    """What a column must ask about the jobs whose values it shows. Each answer may cost a query."""

    session: Session

    def first_jobs(self, physical: Sequence[str]) -> Mapping[str, int]: ...

    def argument_rows(self) -> str: ...

    def fields_of(self, column: "ValueColumn") -> Fields: ...


class ValueColumn:
    """For one query, a column can be *open*: a STRUCT of its value and of whatever else that query asks of it.

    A struct goes through joins, subqueries and groups as the value would. `rewriting` then takes the right member
    wherever the column is used.
    """

    def __init__(self, name: str, physical: Sequence[str], jobs: JobSource) -> None:
        self.name, self.physical, self._jobs = name, list(physical), jobs
        self.is_open = False
        self.is_read_whole = False  # for an open column: whether VALUE is needed
        self.members: dict[str, str] = {}
        self.passed: dict[FieldPath, FieldColumn] = {}  # those of its fields that a stage's query passes on
        self.guard: Callable[[str], str] = str  # wraps its SQL, if it is refused for some maps
        self._tags = {tag for column in physical if not is_hidden(tag := split_column(column).tag)} - {"none"}

    def cells(self, replaced: Mapping[str, str] | None = None) -> dict[str, str]:
        """SQL for each tag. `replaced` has SQL to use for some physical columns."""
        found: dict[str, list[str]] = {}
        for column in self.physical:
            role, _, tag = split_column(column)
            sql = (replaced or {}).get(column, identifier(column))
            found.setdefault(tag, []).append(f"{sql}[job_row + 1]" if role == FRAME else sql)
        return {tag: coalesce(expressions) for tag, expressions in found.items()}

    @property
    def is_argument(self) -> bool:
        return all(split_column(column).role == ARGUMENT for column in self.physical)

    @property
    def has_objects(self) -> bool:
        return not self._tags.isdisjoint(("pickle", "large"))

    @property
    def is_all_null(self) -> bool:
        return not self._tags

    @property
    def is_mixed(self) -> bool:
        return "large" not in self._tags and sql_types.common_type(self._tags) is None

    @property
    def reads_as_text(self) -> bool:
        return self.is_mixed and self.is_argument and not self.has_objects

    @property
    def exact_tags(self) -> set[str] | None:
        """Its tag, if what SQL shows is the value itself; no tag if it is all None."""
        tags = {split_column(column).tag for column in self.physical} - {"none"}
        return tags if len(tags) <= 1 and tags <= set(_TOLD_BY_SQL) else None

    @cached_property
    def fields(self) -> Fields:
        return self._jobs.fields_of(self)

    @cached_property
    def refusal(self) -> str:
        """Why SQL can't show it, if so."""
        if "large" in self._tags:
            job_id = self._first_jobs()["large"]
            return f"Column {self.name!r} has a value too large for SQL, in job {job_id}. Use results()."
        if self.reads_as_text:
            rows = self._jobs.argument_rows()
            return sql_types.look_alikes(self._jobs.session, f"Column {self.name!r}", self._values(self.cells()), rows)
        if not self.is_mixed:
            return ""
        way_out = "Read into the objects with a dot" if self.has_objects else "Cast it, as in x::VARCHAR"
        return (
            f"Column {self.name!r} has mixed types: {sql_types.kinds_with_examples(self._first_jobs())}. SQL would "
            f'have to change some of them. {way_out}, select one kind first, with reg["map name"] or where(), or '
            "read the values with results()."
        )

    def field(self, path: FieldPath) -> "FieldColumn":
        if path not in self.passed:
            self.passed[path] = FieldColumn(self, path)
        return self.passed[path]

    def passed_fields(self) -> Iterator["FieldColumn"]:
        for column in self.passed.values():
            yield column
            yield from column.passed_fields()

    def by_type(self) -> dict[str, str]:
        """Members for the values of each tag, in their own SQL type."""
        return {f"job_type:{tag}": sql_types.own_type(tag, sql) for tag, sql in self._values(self.cells()).items()}

    def identity(self) -> str:
        """Empty for a value that has none stored."""
        cells = self.cells()
        # An outline is there for each pickle of a result, and is far shorter.
        others = [sql for tag, sql in self._values(cells).items() if tag not in ("pickle", "large")]
        present = " OR ".join(f"{sql} IS NOT NULL" for sql in [*others, *filter(None, [cells.get(FIELDS)])])
        return f"coalesce({cells.get(IDENTITY, 'NULL')}, CASE WHEN {present or 'false'} THEN ''::BLOB END)"

    def select(self, replaced: Mapping[str, str], *, with_cells: bool = False) -> str:
        cells = self.cells(replaced)
        if not self.is_open:
            sql = refuse(self.refusal) if self.refusal else self._shown(cells)
        else:
            members = {VALUE: self._shown(cells) if self.is_read_whole else "NULL::BLOB", **self._members()}
            members |= {CELL + tag: sql for tag, sql in cells.items() if with_cells and tag != "none"}
            sql = _packed(members)
            if self.is_read_whole:
                present = " OR ".join(f"{value} IS NOT NULL" for value in self._values(cells).values())
                sql = f"CASE WHEN {present or 'false'} THEN {sql} END"
        return f"{self.guard(sql)} AS {identifier(self.name)}"

    def _members(self) -> dict[str, str]:
        return self.members | {each.member: each.struct() for each in self.passed.values() if each.is_open}

    def _values(self, cells: Mapping[str, str]) -> dict[str, str]:
        return {tag: sql for tag, sql in cells.items() if tag in self._tags}

    def _shown(self, cells: Mapping[str, str]) -> str:
        values = {tag: sql for tag, sql in self._values(cells).items() if tag != "large"}
        if kind := sql_types.common_type(values):
            return sql_types.combined(f"Column {self.name!r}", values, kind, self._first_jobs)
        return sql_types.as_text(values)

    def _first_jobs(self) -> dict[str, int]:
        found: dict[str, int] = {}
        visible = [column for column in self.physical if split_column(column).tag in self._tags]
        for column, job_id in self._jobs.first_jobs(visible).items():
            tag = split_column(column).tag
            found[tag] = min(job_id, found.get(tag, job_id))
        return found


class FieldColumn(ValueColumn):
    """A field that a stage's query passes on. If it is open, its struct is a member of its parent's."""

    def __init__(self, parent: ValueColumn, path: FieldPath) -> None:
        super().__init__(parent.fields.dotted(path), (), parent._jobs)
        self._whole: ValueColumn = parent._whole if isinstance(parent, FieldColumn) else parent
        self._path: FieldPath = (*parent._path, *path) if isinstance(parent, FieldColumn) else path
        self.member = f"job_passed{path_word(path)}"
        self.fields, self.refusal = parent.fields.below(path), ""
        self._tags = set(self.cells())

    def cells(self, replaced: Mapping[str, str] | None = None) -> dict[str, str]:
        return self.fields.by_tag(())

    @property
    def is_argument(self) -> bool:
        return self._whole.is_argument

    @property
    def has_objects(self) -> bool:
        return self.fields.is_node(())

    @property
    def is_all_null(self) -> bool:
        return not self._tags and not self.has_objects

    @property
    def is_mixed(self) -> bool:
        return self.fields.sql(()).is_mixed

    @property
    def reads_as_text(self) -> bool:
        return self.is_mixed

    @property
    def exact_tags(self) -> set[str] | None:
        if len(self._tags) > 1 or not self._tags <= set(_TOLD_BY_SQL) or self.has_tokens:
            return None
        return self._tags

    def struct(self) -> str:
        members = {VALUE: self.fields.sql(()).sql, **self._members()}
        members |= {CELL + tag: sql for tag, sql in self.cells().items()}
        members[TOKEN] = f"CASE WHEN {self._needs_token} THEN {self._token} END" if self.has_tokens else "NULL::TEXT"
        return f"CASE WHEN {self.fields.has_value(())} THEN {_packed(members)} END"

    def wholes(self) -> str:
        """A SELECT of each token, with the cells of a whole value that has it."""
        self.fields.require_told_apart((), any_class=True)
        rows = f"({self.fields.rows})"
        replaced: dict[str, str] = {}
        for column in self._whole.physical:
            if split_column(column).role == ARGUMENT and split_column(column).tag in _PICKLES:
                replaced[column] = f"job_pickle_{len(replaced)}"
        if replaced:  # these are not kept with their fields
            pickles = ", ".join(f"{identifier(column)} AS {name}" for column, name in replaced.items())
            rows += f" LEFT JOIN (SELECT job_id, {pickles} FROM ({self._jobs.argument_rows()})) USING (job_id)"
        cells = self._whole.cells(replaced).items()
        selected = [f"{sql} AS {identifier(tag)}" for tag, sql in cells if tag in _PICKLES or tag.startswith(FIELDS)]
        selected += [f"{self._token} AS job_token", f"{text(path_word(self._path))} AS job_path"]
        return f"SELECT {', '.join(selected)} FROM {rows} WHERE {self._needs_token}"

    @property
    def _token(self) -> str:
        return self.fields.digest(())

    @cached_property
    def _needs_token(self) -> str:
        fields = self.fields
        is_noted = f"{fields.note(())} IS NOT NULL"
        if not self.is_argument:  # a result that is a NumPy scalar is Python's
            is_noted += f" AND {fields.note((), SCALAR)} IS NULL"
        tests = [f"coalesce({fields.is_present(())}, false)", f"({is_noted})"]
        # With no notes, a text may be a path or a label, and a list of floats may have had ints.
        if fields.has_old:
            for tag, sql in self.cells().items():
                if tag in ("str", "decimal", "instant") or ":" in tag:
                    tests.append(f"({fields.is_old} AND {sql} IS NOT NULL)")
        return f"({' OR '.join(tests)})"

    @cached_property
    def has_tokens(self) -> bool:
        return self.fields.has(()) and self.fields.first_job(self._needs_token) is not None


def _packed(members: Mapping[str, str]) -> str:
    return f"struct_pack({', '.join(f'{identifier(name)} := {sql}' for name, sql in members.items())})"
