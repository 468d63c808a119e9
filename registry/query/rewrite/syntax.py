"""A query as DuckDB's parse tree: reading it, looking through it, making nodes, and writing it out again."""

import copy
import json
import re
from collections.abc import Iterator
from typing import Any

import duckdb

from registry.base.errors import QueryError
from registry.query.quoting import identifier, text
from registry.query.session import Session

Node = dict[str, Any]

# SQL calls these without brackets, unless a column has the name.
CLOCKS = frozenset({"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"})

_STEP = "\x1f"  # between the keys of a path that has to pass for one name
_NAME = r'(?:"(?:[^"]|"")*"|[^\W\d]\w*)'
_SKIPPED = r"""'(?:[^']|'')*'|\$(?P<tag>\w*)\$.*?\$(?P=tag)\$|--[^\n]*|/\*.*?\*/"""
_DEEP_STAR = re.compile(rf"{_SKIPPED}|(?P<path>{_NAME}(?:\.{_NAME})+)\.\*|{_NAME}", re.DOTALL)


def one_statement(session: Session, readings: list[str], advice: str = "") -> str:
    """The first of these that is one query."""
    for sql in map(_with_flat_stars, readings):
        try:
            statements = session.connection.extract_statements(sql)
        except duckdb.Error as error:
            problem = f"The query can't be read. {error}"
        else:
            if len(statements) == 1 and statements[0].type == duckdb.StatementType.SELECT:
                return sql
            problem = f"Give one query that only reads, not {sql!r}"
            if re.search(r"\bpivot\b", sql, re.IGNORECASE):  # without them, DuckDB would first create a type
                problem += ". A PIVOT must list its values, as in ON method IN ('ols', 'lasso')."
    raise QueryError(f"{problem}\n{advice}".rstrip())


def _with_flat_stars(sql: str) -> str:
    """DuckDB takes only one name before a star, so `cfg.optim.*` becomes one."""

    def flatten(found: re.Match[str]) -> str:
        return f"{identifier(_STEP.join(split_path(found['path'])))}.*" if found["path"] else found[0]

    return _DEEP_STAR.sub(flatten, sql) if ".*" in sql else sql


def star_path(star: Node) -> list[str]:
    """The names before a star."""
    return str(star["relation_name"]).split(_STEP) if star["relation_name"] else []


def split_path(dotted: str) -> list[str]:
    """The keys of `cfg.optim."a.b"`."""
    keys = re.findall(r'(?:^|\.)("(?:[^"]|"")*"(?=\.|$)|[^.]*)', dotted)
    return [key[1:-1].replace('""', '"') if re.fullmatch(r'".*"', key, re.DOTALL) else key for key in keys]


class Syntax:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._templates: dict[str, Node] = {}

    def parse(self, sql: str) -> Node | None:
        """None for the few queries that DuckDB gives no tree of."""
        ((tree,),) = self._session.probe(f"SELECT json_serialize_sql({text(sql)})")
        try:
            parsed = json.loads(tree)
        except RecursionError:
            return None
        return None if parsed["error"] else dict(parsed["statements"][0]["node"])

    def sql(self, query: Node) -> str:
        tree = json.dumps({"error": False, "statements": [{"node": query}]})
        return str(self._session.probe(f"SELECT json_deserialize_sql({text(tree)})")[0][0])

    def name_of(self, expression: Node) -> str:
        """What DuckDB calls a column that has no alias."""
        query = copy.deepcopy(self._template("1"))
        query["select_list"] = [expression]
        return self.sql(query).removeprefix("SELECT ")

    def expression(self, template: str, *operands: Node) -> Node:
        """In the template, `job_0`, `job_1` and so on stand for the operands."""
        made: Node = copy.deepcopy(self._template(template)["select_list"][0])
        for node in [node for node in walk(made) if node.get("class") == "COLUMN_REF"]:
            replace_node(node, copy.deepcopy(operands[int(node["column_names"][0].removeprefix("job_"))]))
        return made

    def _template(self, expression: str) -> Node:
        if expression not in self._templates:
            query = self.parse(f"SELECT {expression}")
            assert query
            self._templates[expression] = query
        return self._templates[expression]


def walk(tree: Any) -> Iterator[Node]:
    """Every node at or below this one."""
    pending = [tree]
    while pending:
        if isinstance(item := pending.pop(), dict):
            yield item
            pending += reversed(item.values())
        elif isinstance(item, list):
            pending += reversed(item)


def outside_subqueries(tree: Any) -> Iterator[Node]:
    inner = {id(node) for each in walk(tree) if each.get("class") == "SUBQUERY" for node in walk(each["subquery"])}
    return (node for node in walk(tree) if id(node) not in inner)


def replace_node(node: Node, new: Node) -> None:
    """In place, keeping its alias."""
    new = {**new, "alias": node.get("alias", "")}
    node.clear()
    node.update(new)


def column_node(*names: str) -> Node:
    return {"class": "COLUMN_REF", "type": "COLUMN_REF", "alias": "", "column_names": list(filter(None, names))}


def function_name(node: Node) -> str:
    """Empty for anything but a call."""
    return str(node.get("function_name", "")).lower()


def arguments_of(call: Node) -> list[Node]:
    return [argument["expression"] for argument in call["arguments"]]


def written_columns(query: Node | None) -> list[str]:
    """The names of its columns as far as its text tells. An empty one stands for any number of others."""
    names = []
    for column in (query or {}).get("select_list", [{}]):
        path = column.get("column_names", ())
        name = column.get("alias") or (path[0] if len(path) == 1 else "")
        is_several = any(node.get("class") == "STAR" or function_name(node) == "unnest" for node in walk(column))
        names.append("" if is_several or name in names else name)
    return names


def draws_sample(query: Node | None) -> bool:
    return any(node.get("sample") for node in walk(query))


def clocks_in(query: Node | None) -> list[str]:
    paths = (node.get("column_names", ()) for node in walk(query))
    return [path[0] for path in paths if len(path) == 1 and path[0].lower() in CLOCKS]
