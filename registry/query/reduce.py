"""The user's SQL: what it asks for, and running it."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from registry.base.errors import RegistryError
from registry.query.quoting import identifier
from registry.query.rewrite.statement import Statement
from registry.query.rewrite.syntax import one_statement, split_path
from registry.query.session import Session
from registry.query.tables.views import Views
from registry.store.format.ids import IdSet
from registry.values.table import Table

if TYPE_CHECKING:
    import pyarrow as pa


_FULL = re.compile(r"(?:\s|\(|--[^\n]*\n|/\*.*?\*/)*(select|with|from)\b", re.IGNORECASE | re.DOTALL)
_PYTHON_TYPES = {"BOOLEAN": bool, "BIGINT": int, "HUGEINT": int, "DOUBLE": float, "VARCHAR": str}
_FORMS = "Give only expressions, such as avg(result), or else a full query that starts with SELECT, WITH or FROM."
_SMALL = 1000  # rows


class ParsedQuery(Statement):
    """Checked when it is made, so that a slip of syntax is not found after hours of waiting."""

    def __init__(
        self,
        session: Session,
        query: str | None,
        by: str | Sequence[str] | None = None,
        params: Any = None,
        tables: Mapping[str, Any] | None = None,
    ) -> None:
        if query is not None and not isinstance(query, str):
            raise TypeError(f"The query must be SQL text, such as 'avg(result)', not {query!r}")
        keys = [by] if isinstance(by, str) else by or []
        if not isinstance(keys, list | tuple) or not all(isinstance(key, str) and key for key in keys):
            raise TypeError(f"`by` must be a column's name or a list of them, not {by!r}")
        looks_full = _FULL.match(query or "")
        if query is not None and not looks_full:
            query = query.rstrip("; \t\r\n")
        may_be_expressions = not looks_full or (query or "").lstrip().startswith("(")  # as "(SELECT 1) + sum(x)" is
        if keys and (query is None or not may_be_expressions):
            raise ValueError(
                "`by` goes with expressions, as in reduce('avg(result)', by='n'). A full query has GROUP BY."
            )
        self._keys, self._expressions = keys, "*" if query is None else query
        readings = [query] if query is not None and looks_full and not keys else []
        if may_be_expressions:
            readings.append(self._of_expressions([[key] for key in keys]))
        super().__init__(session, one_statement(session, readings, "" if looks_full else _FORMS), params, tables)
        is_full = not may_be_expressions or (len(readings) > 1 and not self.sql.startswith("SELECT\n"))
        # Expressions turn out to be rows or a summary once their columns are known.
        self._gives: Literal["summary", "rows", "anything", "expressions"] = (
            "summary" if keys else "rows" if query is None else "anything" if is_full else "expressions"
        )

    def _of_expressions(self, paths: list[list[str]]) -> str:
        if not paths:
            return f"SELECT\n{self._expressions}\nFROM results"
        keys = [".".join(map(identifier, path if len(path) == 1 else ["results", *path])) for path in paths]
        named = (
            key if len(path) == 1 else f"{key} AS {identifier(name)}"
            for key, path, name in zip(keys, paths, self._keys, strict=True)
        )
        # By position, since DuckDB would take two fields that differ only by case for one.
        grouped = ", ".join(key if len(paths[slot]) == 1 else str(slot + 1) for slot, key in enumerate(keys))
        return f"SELECT {', '.join(named)},\n{self._expressions}\nFROM results GROUP BY {grouped} ORDER BY {grouped}"

    def prepare(self, views: Views, *, exact: bool = False) -> None:
        """With `exact`, see `exact_rows`."""
        if any("." in key for key in self._keys):
            names = {column.name.lower() for column in self.table(views, "results").values}
            paths = [_path_of(key, names) for key in self._keys]
            self.reword(one_statement(self.session, [self._of_expressions(paths)]))
        super().prepare(views, exact=exact)
        if self._gives == "expressions":
            self._gives = "rows" if self._keeps_rows() else "summary"
        if self._gives == "rows":
            self.table(views, "results").put_in_order(self.session, "results")
            if re.search(r"\bover\b", self.sql, re.IGNORECASE):  # a window function leaves rows in its own order
                self.sql += " ORDER BY job_id"

    def answer(self) -> Table:
        if self._gives != "summary":
            return Table(self.session.table(self.sql, self.params))
        self.session.check_files()
        return self.session.run(self._summary, self.sql)

    def _summary(self) -> Table:
        relation = self.session.connection.sql(self.sql, params=self.params)
        names, held = relation.columns, relation.materialize()
        kinds = [_PYTHON_TYPES[name] for name in map(str, held.types) if name in _PYTHON_TYPES]
        if len(kinds) == len(names):
            rows = held.limit(_SMALL + 1).fetchall()
            integers = (value for row in rows for value in row if type(value) is int)
            if len(rows) <= _SMALL and all(-(2**63) <= value < 2**63 for value in integers):
                return Table._of_rows(names, kinds, rows)
        return Table(held.to_arrow_table().rename_columns(names))

    def _keeps_rows(self) -> bool:
        described = f"DESCRIBE {self.sql} ORDER BY job_id"
        try:
            self.session.run(lambda: self.session.connection.execute(described, self.params).fetchall())
        except RegistryError:
            return False
        return True


def _path_of(key: str, columns: set[str]) -> list[str]:
    """A key of `by` is a column's name, dots and all, or else a path into one."""
    path = split_path(key)
    return path if key.lower() not in columns and path[0].lower() in columns and all(path) else [key]


def costs(session: Session, views: Views, cost: str) -> "pa.Table":
    """`job_id` and `job_cost`, the dearest first."""
    rows = f"SELECT job_id, CAST((\n{cost}\n) AS DOUBLE) AS job_cost FROM jobs"
    sql = one_statement(session, [f"FROM ({rows}) SELECT job_id, job_cost ORDER BY 2 DESC NULLS FIRST, 1"])
    statement = Statement(session, sql, with_facts=False)
    statement.prepare(views)
    return session.table(statement.sql, statement.params)


def sample_by(session: Session, views: Views, by: Any, count: int, seed: int) -> IdSet:
    """That many jobs of each group. A job's place in the draw depends only on its id and the seed."""
    keys = [by] if isinstance(by, str) else by
    if not isinstance(keys, list | tuple) or not all(isinstance(key, str) and key for key in keys):
        raise TypeError(f"`by` must be a column's name or a list of them, not {by!r}")
    columns = {name.lower() for name in views.argument_names}
    groups = ", ".join(".".join(map(identifier, _path_of(key, columns))) for key in keys)
    rank = f"row_number() OVER (PARTITION BY {groups} ORDER BY md5_number('{seed} ' || job_id))"
    statement = Statement(session, one_statement(session, [f"SELECT job_id FROM jobs QUALIFY {rank} <= {count}"]))
    statement.prepare(views)
    return IdSet.from_arrow(session.table(statement.sql, statement.params)["job_id"])
