"""One query: the tables and columns that it names, and the SQL that DuckDB is given for it."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

import duckdb

from registry.base.errors import QueryError, suggest
from registry.query.given_tables import register_tables
from registry.query.parameters import Params, bindable, by_identifier, checked_params
from registry.query.rewrite.expressions import AVERAGES, MACROS
from registry.query.rewrite.nans import NAN_MACROS, NanGuards
from registry.query.rewrite.rewriting import Rewriter
from registry.query.rewrite.scopes import Output, Outputs, Scope
from registry.query.rewrite.syntax import Node, Syntax, function_name, star_path, walk
from registry.query.session import OF_BOOLEANS, Session
from registry.query.tables.columns import ValueColumn
from registry.query.tables.views import HIDDEN, SqlTable, Views, create_tables
from registry.store.format.maps import Map
from registry.store.format.state import State

_OWN = ("results", "jobs")
_TAKE_TABLES = ("query", "query_table", "histogram", "histogram_values")  # table functions, which are given a name


class Statement:
    """After `prepare`, `sql` and `params` are ready to run."""

    _has_results_in_jobs = False  # whether a name in `jobs` could be taken for a result's

    def __init__(
        self,
        session: Session,
        sql: str,
        params: Any = None,
        tables: Mapping[str, Any] | None = None,
        *,
        with_facts: bool = True,
    ) -> None:
        self.session, self.syntax, self._with_facts = session, Syntax(session), with_facts
        self._given_params = checked_params(params)
        self._given_tables = register_tables(session, tables)
        self._tables: dict[str, SqlTable] = {}
        self._from_pickles: list[bool] | None = None  # for each column of the answer, where that is known
        self.reword(sql)

    def reword(self, sql: str) -> None:
        self.sql, self.tree = sql, self.syntax.parse(sql)
        nodes = list(walk(self.tree))
        self.functions = set(filter(None, map(function_name, nodes)))
        self.table_names = list(dict.fromkeys(_table_names(self.tree)))
        self._is_opaque = self.tree is None or any(
            function_name(node["function"]) in _TAKE_TABLES for node in nodes if node.get("type") == "TABLE_FUNCTION"
        )
        if self._is_opaque:
            self.table_names += re.findall(r"\b(results|jobs)\b", sql, re.IGNORECASE)
        self.tables = {name.lower() for name in self.table_names}.intersection(_OWN)
        self._names = _column_names(nodes)
        aliases = {node["alias"].lower() for node in nodes if node.get("type") == "BASE_TABLE"}
        rows = aliases | {name.lower() for name in self.table_names}
        self._reads_all = self._is_opaque or any(_reads_all(node, rows) for node in nodes)

    def maps_read(self, state: State) -> list[Map]:
        """Those that it names as tables. `results`, `jobs` and its own names win."""
        found: dict[str, Map] = {}
        for name in self.table_names:
            if name.lower() in (*_OWN, *self._given_tables):
                continue
            alike = [map_ for map_ in state.maps.values() if map_.name.lower() == name.lower()]
            matches = [map_ for map_ in alike if map_.name == name] or alike
            if len(matches) > 1 or (matches and found.setdefault(name.lower(), matches[0]) is not matches[0]):
                raise QueryError(
                    f"SQL ignores case, so it can't tell the maps {' and '.join(repr(map_.name) for map_ in alike)} "
                    "apart here. Name just one, spelled exactly, and pass the other's reduce() in tables=."
                )
        return list(found.values())

    def table(self, views: Views, name: str) -> SqlTable:
        """`results` or `jobs`."""
        if name not in self._tables:
            is_jobs = name == "jobs"
            self._tables[name] = views.jobs_table(with_facts=self._with_facts) if is_jobs else views.results_table()
            self._tables[name].add_aliases(self._names)
        return self._tables[name]

    def prepare(self, views: Views, *, exact: bool = False) -> None:
        """Make the views that it reads. With `exact`, columns that it passes on stay open, with their cells."""
        try:
            self._prepare(views, exact=exact)
        except QueryError:
            self.session.check_files()  # damage may be why
            raise

    def _prepare(self, views: Views, *, exact: bool) -> None:
        session, snapshot = self.session, views.snapshot
        tables = {name: self.table(views, name) for name in sorted(self.tables)}
        for map_ in self.maps_read(snapshot.state):
            jobs = map_.jobs & views.named_rows.get(map_.name, map_.jobs)
            tables[map_.name.lower()] = Views(session, snapshot, jobs, [map_.name]).results_table()
            tables[map_.name.lower()].add_aliases(self._names)
        session.table_hint = lambda name: suggest(
            name, [*_OWN, *self._given_tables, *(map_.name for map_ in snapshot.state.maps.values())]
        )
        for table in tables.values():
            table.hidden = tuple(name for name in HIDDEN if name in {each.partition(".")[0] for each in self._names})
        self._refuse_ambiguous(tables, exact=exact)
        self.params: Params = _bindable(self._given_params)
        self._rewrite(tables, exact=exact)
        self.read_tables = tables
        session.read_columns = create_tables(session, tables, self._is_named, with_cells=exact)
        if exact:
            for name, table in tables.items():
                table.put_in_order(session, name)
        if not self.functions.isdisjoint(AVERAGES) and self._averages_booleans():
            self._rewrite(tables, exact=exact, averages_booleans=True)

    def may_hold_pickles(self, position: int) -> bool:
        """Whether a column of the answer may be computed from pickles. Ask after `prepare` with `exact`."""
        if self._from_pickles is None:
            columns = (column for table in self.read_tables.values() for column in table.values)
            return any(column.has_objects and (column.is_read_whole or self._is_opaque) for column in columns)
        return self._from_pickles[position]

    def _refuse_ambiguous(self, tables: Mapping[str, SqlTable], *, exact: bool) -> None:
        """A star may show both of two values side by side, but a stage would take one of them by its name."""
        for name, table in tables.items():
            if name == "jobs" and not self._has_results_in_jobs:
                continue
            for column in table.values:
                if column.name.lower() in self._names or (exact and self._reads_all):
                    table.selection.refuse_if_ambiguous(column)

    def _is_named(self, column: str) -> bool:
        return self._reads_all or column.lower() in self._names

    def _averages_booleans(self) -> bool:
        """DuckDB sums booleans, but won't average them."""
        try:
            self.session.connection.execute(f"DESCRIBE {self.sql}", self.params).fetchall()
        except duckdb.Error as error:
            return (refused := OF_BOOLEANS.search(str(error))) is not None and refused[1].lower() in AVERAGES
        return False

    def _rewrite(self, tables: Mapping[str, SqlTable], *, exact: bool, averages_booleans: bool = False) -> None:
        """A query that needs no change is run as it was written."""
        if self.tree is None:
            return
        given = by_identifier(self._given_params)
        if exact or averages_booleans or not self._is_plain(tables):
            tree, rewriter = self._rewritten(tables, exact=exact, averages_booleans=averages_booleans)
            params, ambiguous = rewriter.expressions.params, rewriter.ambiguous
            has_changed = rewriter.expressions.has_changed
        else:
            tree, params, ambiguous, has_changed = copy.deepcopy(self.tree), given, set(), False
        has_guards = NanGuards(self.syntax, params, ambiguous).add_to(tree)
        if has_changed or has_guards:
            self._require_params(given)
            self._finish(tree, params)

    def _is_plain(self, tables: Mapping[str, SqlTable]) -> bool:
        """Whether nothing depends on which column each of its names means."""
        if any(table.hidden or table.aliases for table in tables.values()):
            return False
        if any(node.get("type") == "JOIN" for node in walk(self.tree)):
            return False
        columns = (column for table in tables.values() for column in table.values)
        return not any(column.has_objects or column.is_mixed or column.is_all_null for column in columns)

    def _rewritten(
        self, tables: Mapping[str, SqlTable], *, exact: bool, averages_booleans: bool
    ) -> tuple[Node, Rewriter]:
        """A copy of its tree, and the rewriter that went through it last."""
        assert self.tree
        columns = [column for table in tables.values() for column in table.values]

        def outputs_of(name: str) -> Outputs | None:
            if name.lower() in self._given_tables:
                return Outputs(list(map(Output, self._given_tables[name.lower()])))
            return _outputs(tables[name.lower()]) if name.lower() in tables else None

        params, keeps_names = by_identifier(self._given_params), averages_booleans
        while True:  # opening a column changes what its earlier uses must say
            was_open, tree = _open_ones(columns), copy.deepcopy(self.tree)
            rewriter = Rewriter(
                self.syntax,
                outputs_of,
                params,
                averages_booleans=averages_booleans,
                keeps_names=keeps_names,
                passes_fields=exact,
            )
            outputs = rewriter.query(tree, Scope())
            if not outputs.has_others and not self._is_opaque:
                self._from_pickles = [output.may_hold_pickles for output in outputs.known]
            for output in outputs.known:
                if exact and _needs_cells(output):
                    for column in output.origins:
                        column.is_open = column.is_read_whole = True
                else:
                    rewriter.close(output)
            is_settled = was_open == _open_ones(columns)
            if is_settled and not rewriter.expressions.has_changed:
                return copy.deepcopy(self.tree), rewriter
            if is_settled and keeps_names:
                return tree, rewriter
            keeps_names = True

    def _require_params(self, params: Mapping[str, Any]) -> None:
        wanted = {node["identifier"].lower() for node in walk(self.tree) if node.get("class") == "PARAMETER"}
        if wanted != params.keys():
            named = ", ".join(f"${name}" for name in sorted(wanted ^ params.keys()))
            raise QueryError(f"The query's parameters and params differ in {named}. Give a value for each ? or $name.")

    def _finish(self, tree: Node, values: Mapping[str, Any]) -> None:
        """Rewriting adds parameters and drops others, so those that are left are named afresh."""
        names: dict[str, str] = {}
        for node in walk(tree):
            if node.get("class") == "PARAMETER":
                node["identifier"] = names.setdefault(node["identifier"].lower(), f"given_{len(names)}")
        self._create_macros(set(map(function_name, walk(tree))))
        self.params = {new: bindable(values[old]) for old, new in names.items()} or None
        self.sql = self.syntax.sql(tree)

    def _create_macros(self, called: set[str]) -> None:
        for macros in (MACROS, NAN_MACROS):  # one may call those before it in its table
            if not called.isdisjoint(macros):
                definitions = (f"CREATE MACRO IF NOT EXISTS {name}{body}" for name, body in macros.items())
                self.session.connection.execute("; ".join(definitions))


def _outputs(table: SqlTable) -> Outputs:
    values = [Output(each.name, (each,), each.reads_as_text, each in table.aliases) for each in table.values]
    hidden = [Output(name, is_hidden=True) for name in table.hidden]
    return Outputs([*map(Output, table.first), *values, *map(Output, table.last), *hidden])


def _open_ones(columns: list[ValueColumn]) -> list[ValueColumn]:
    return [each for column in columns for each in (column, *column.passed_fields()) if each.is_open]


def _needs_cells(output: Output) -> bool:
    """Whether what SQL shows of a column that is passed on falls short of its values."""
    tags = [column.exact_tags for column in output.origins]
    return None in tags or len({tag for each in tags for tag in each or ()}) > 1


def _bindable(params: Params) -> Params:
    if isinstance(params, dict):
        return {name: bindable(value) for name, value in params.items()}
    return params and list(map(bindable, params))


def _table_names(tree: Any) -> Iterator[str]:
    """The tables that a query reads, apart from its CTEs."""
    pending = [(tree, frozenset[str]())]  # each with the names of the CTEs that it can see
    while pending:
        item, own = pending.pop()
        if isinstance(item, list):
            pending += [(each, own) for each in reversed(item)]
        elif isinstance(item, dict):
            if item.get("type") == "BASE_TABLE" and (item["schema_name"] or item["table_name"].lower() not in own):
                yield item["table_name"]
            for entry in item.get("cte_map", {}).get("map", ()):
                pending.append((entry["value"], own))
                own |= {entry["key"].lower()}
            if "cte_name" in item:
                own |= {item["cte_name"].lower()}
            pending += [(value, own) for key, value in reversed(item.items()) if key != "cte_map"]


def _column_names(nodes: list[Node]) -> set[str]:
    """Every name that may be a column's, in lower case."""
    names: list[str] = []
    for node in nodes:
        names += [*node.get("column_names", ()), *node.get("using_columns", ())]
        if node.get("class") == "STAR":
            names += star_path(node)
        elif function_name(node):
            names += node.get("qualified_name", {}).get("path", [])[:-1]  # as in `name.upper()`
    return {name.lower() for name in names}


def _reads_all(node: Node, tables: set[str]) -> bool:
    """Whether a node may use columns without naming them. `tables` are the names that stand for whole rows."""
    if node.get("class") == "STAR":
        return not node["relation_name"] or node["relation_name"].lower() in tables
    if node.get("class") == "COLUMN_REF":
        return node["column_names"][-1].lower() in tables
    is_by_position = node.get("class") == "POSITIONAL_REFERENCE" or bool(node.get("column_name_alias"))
    return is_by_position or node.get("type") in ("PIVOT", "SHOW_REF") or node.get("ref_type") == "NATURAL"
