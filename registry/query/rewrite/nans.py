"""NaN passes no test of order, and wins nothing. DuckDB alone takes it for the greatest number.

Any expression can give NaN, as `0 / 0` and `corr` do, and the parse tree has no types. So every operand is guarded, by
macros that DuckDB folds away where it is no float.
"""

import copy
from collections.abc import Collection, Mapping
from typing import Any

from registry.query.rewrite.syntax import (
    Node,
    Syntax,
    arguments_of,
    column_node,
    function_name,
    outside_subqueries,
    replace_node,
    walk,
)
from registry.query.tables.columns import VALUE

NAN_MACROS = {
    "job_is_nan": "(x) AS typeof(x) IN ('DOUBLE', 'FLOAT') AND isnan(TRY_CAST(x AS DOUBLE))",
    "job_nan_as_null": "(x) AS CASE WHEN job_is_nan(x) THEN NULL ELSE x END",
    # A key may be an open column, and only its text can be looked into without knowing that it is a struct.
    "job_sort_key": f"""(x) AS CASE WHEN job_is_nan(x) OR (starts_with(typeof(x), 'STRUCT({VALUE} DOUBLE')
        AND regexp_matches(x::VARCHAR, '^..{VALUE}.: -?nan')) THEN NULL ELSE x END""",
}

_LESS = ("COMPARE_LESSTHAN", "COMPARE_LESSTHANOREQUALTO")
_GREATER = ("COMPARE_GREATERTHAN", "COMPARE_GREATERTHANOREQUALTO")
_EXTREMES = ("greatest", "least")
_BY_FIRST = ("max", "min", "median", "mad", "quantile", "quantile_cont", "quantile_disc")
_BY_SECOND = (
    *("arg_max", "argmax", "max_by", "arg_max_null", "arg_max_nulls_last"),
    *("arg_min", "argmin", "min_by", "arg_min_null", "arg_min_nulls_last"),
)
_BY_ITEMS = ("list_max", "list_min", "list_median")
_LIST_AGGREGATES = ("list_aggregate", "list_aggr", "array_aggregate", "array_aggr", "aggregate")
_NEVER_NAN = ("max", "min", "count", "count_star", "row_number", "rank", "dense_rank", *_EXTREMES)
# A copy of an expression with one of these would not give the same value.
_UNREPEATABLE = ("unnest", "unlist", "generate_subscripts", "regexp_split_to_table", "random", "uuid", "uuidv4")


class NanGuards:
    """Changes a tree in place. Its columns keep their names."""

    def __init__(self, syntax: Syntax, params: Mapping[str, Any], ambiguous: Collection[str]) -> None:
        """The `ambiguous` names are those of several joined tables. A whole key of ORDER BY may still be one."""
        self._syntax, self._params, self._ambiguous = syntax, params, ambiguous
        self._changes = 0

    def add_to(self, tree: Node) -> bool:
        """Returns whether it needed any."""
        self._visit(tree)
        return self._changes > 0

    def _visit(self, tree: Any) -> None:
        if isinstance(tree, list):
            for item in tree:
                self._visit(item)
        elif isinstance(tree, dict):
            for key, part in tree.items():
                if key == "select_list" or (key == "aggregates" and len(part) > 1):
                    for item in part:
                        self._visit_named(item)
                elif key != "condition" or tree.get("ref_type") != "ASOF":  # whose inequality must stand alone
                    self._visit(part)
            if "modifiers" in tree:
                self._order_by(tree)
            elif "class" in tree:
                self._expression(tree)

    def _visit_named(self, item: Node) -> None:
        written, changes = copy.deepcopy(item), self._changes
        self._visit(item)
        if self._changes > changes and not item["alias"] and not _has_star(written):
            item["alias"] = self._syntax.name_of(written)

    def _replace(self, node: Node, template: str, *others: Node) -> None:
        """In the template, `job_0` is the node itself."""
        replace_node(node, self._syntax.expression(template, node, *others))
        self._changes += 1

    def _may_be_nan(self, node: Node) -> bool:
        if node["class"] == "PARAMETER":
            value = self._params.get(node["identifier"].lower())
            return isinstance(value, float) and value != value
        if node["class"] == "COLUMN_REF":
            return bool(node["column_names"][-1] != "job_id")
        return node["class"] not in ("CONSTANT", "COLLATE") and function_name(node) not in _NEVER_NAN

    def _as_null(self, node: Node, macro: str = "job_nan_as_null") -> None:
        if node["type"] == "OPERATOR_UNPACK":
            self._as_null(node["children"][0])
        elif self._may_be_nan(node):
            self._replace(node, f"{macro}(job_0)")

    def _expression(self, node: Node) -> None:
        if node["type"] in _LESS:
            self._comparison(node, node["left"], node["right"])
        elif node["type"] in _GREATER:
            self._comparison(node, node["right"], node["left"])
        elif node["class"] == "BETWEEN":
            self._comparison(node, node["input"], node["upper"])
        elif node.get("subquery_type") == "ANY" and node["comparison_type"] in (*_LESS, *_GREATER):
            self._quantified(node)
        elif function_name(node):
            self._call(node)

    def _comparison(self, node: Node, lesser: Node, greater: Node) -> None:
        """Only NaN on the greater side passes wrongly. The test itself stays, for DuckDB to push down or join on."""
        if self._may_be_nan(greater):
            self._replace(node, "job_0 AND (NOT job_is_nan(job_1) OR job_2 IS NULL)", greater, lesser)

    def _quantified(self, node: Node) -> None:
        """`x > ALL (...)` is parsed as `NOT x <= ANY (...)`, with an ANY that has no place in the text."""
        rows = node["subquery"]["node"]
        if node.get("query_location_length"):
            numbers = self._query("FROM (SELECT 1) AS job_rows(job_item) WHERE NOT job_is_nan(job_item)", rows)
            node["subquery"]["node"] = numbers
            self._replace(node, "job_0 AND NOT job_is_nan(job_1)", node["child"])
        else:
            any_nan = self._syntax.expression("(SELECT 1)")  # NULL if there are no rows
            any_nan["subquery"]["node"] = self._query(
                "SELECT bool_or(job_is_nan(job_item) IS TRUE) FROM (SELECT 1) AS job_rows(job_item)", rows
            )
            template = "job_0 OR job_1 IS TRUE OR (job_1 IS NOT NULL AND job_is_nan(job_2))"
            self._replace(node, template, any_nan, node["child"])

    def _query(self, sql: str, rows: Node) -> Node:
        """With `rows` in place of the subquery that it reads."""
        query = self._syntax.parse(sql)
        assert query
        query["from_table"]["subquery"]["node"] = copy.deepcopy(rows)
        return query

    def _call(self, node: Node) -> None:
        name = function_name(node)
        orders = [*node.get("orders", ())]
        if not node["distinct"]:  # with it, DuckDB takes only the arguments as keys
            orders += [*node.get("arg_orders", ()), *node.get("order_bys", {}).get("orders", ())]
        for order in orders:
            self._as_null(order["expression"], "job_sort_key")
        if name not in (*_EXTREMES, *_BY_FIRST, *_BY_SECOND, *_BY_ITEMS, *_LIST_AGGREGATES):
            return
        _spell_out_method(node)
        arguments = arguments_of(node)
        if name in _LIST_AGGREGATES and len(arguments) > 1:
            name = "list_" + arguments[1].get("literal", {}).get("text", "").lower()
        if name in _BY_ITEMS and arguments:
            items = self._syntax.expression(
                "list_transform(job_0, lambda job_1: job_nan_as_null(job_1))", arguments[0], column_node("job_item")
            )
            replace_node(arguments[0], items)
            self._changes += 1
        elif name in _EXTREMES:
            for argument in arguments:
                self._as_null(argument)
        elif name in _BY_FIRST and arguments:
            self._as_null(arguments[0])
        elif name in _BY_SECOND and len(arguments) > 1:
            self._as_null(arguments[1])

    def _order_by(self, query: Node) -> None:
        orders = next((modifier["orders"] for modifier in query["modifiers"] if "orders" in modifier), None)
        if not orders:
            return
        items = query.get("select_list", [])
        has_star = any(map(_has_star, items))
        if _is_all(orders[0]["expression"]) and items and not has_star:
            orders[:] = [{**orders[0], "expression": _position(slot + 1)} for slot in range(len(items))]
        if _groups_by_all(query) and not has_star:
            selected = list(map(_meaning, items))
            for order in orders:
                key = order["expression"]
                is_alias = len(key.get("column_names", ())) == 1 and _label(key) in (i["alias"].lower() for i in items)
                if not is_alias and not _position_of(key) and _meaning(key) in selected:
                    order["expression"] = _position(selected.index(_meaning(key)) + 1)
        # Going up, NaN already comes beside NULL. That will do unless a later key is to mix the two; groups stay whole.
        grouped = [_label(key) for key in query.get("group_expressions", ())]
        guarded = [
            order
            for order in orders
            if _puts_nan_first(order) or not (order is orders[-1] or (_label(order["expression"]) or "?") in grouped)
        ]
        keys = [_sorted_by(order["expression"], query, self._ambiguous) for order in guarded]
        if any(key is None and _puts_nan_first(order) for order, key in zip(guarded, keys, strict=True)):
            self._order_outside(query, orders)
            return
        for order, key in zip(guarded, keys, strict=True):
            if key and self._may_be_nan(key):
                orders.append(dict(order))  # so that rows which had an order still have one
                order["expression"] = copy.deepcopy(key)
                self._as_null(order["expression"], "job_sort_key")

    def _order_outside(self, query: Node, orders: list[Node]) -> None:
        """Sort in a query around this one, where each of its columns can be used in an expression."""
        extra: list[Node] = []
        outer_orders = copy.deepcopy(orders)
        for order in outer_orders:
            key = order["expression"]
            if position := _position_of(key):
                replace_node(key, {**self._syntax.expression("#1"), "index": position})
            elif not self._may_be_nan(key) and key["class"] in ("CONSTANT", "PARAMETER"):
                continue
            elif source := _sorted_by(key, query, self._ambiguous):
                extra.append({**source, "alias": f"job_order_{len(extra)}"})
                replace_node(key, column_node(extra[-1]["alias"]))
            self._as_null(key, "job_sort_key")
        inner = {**query, "modifiers": []}
        if extra:
            inner["select_list"] = [*query["select_list"], *extra]
        outer = self._query("FROM (SELECT 1) AS job_sorted", inner)
        outer["select_list"][0]["exclude_list"] = [item["alias"] for item in extra]
        has_distinct_on = any(modifier.get("distinct_on_targets") for modifier in query["modifiers"])
        for modifier in query["modifiers"]:
            is_distinct = modifier["type"] == "DISTINCT_MODIFIER"
            if is_distinct or (has_distinct_on and "orders" in modifier):
                outer["from_table"]["subquery"]["node"]["modifiers"].append(modifier)
            if not is_distinct:
                outer["modifiers"].append({**modifier, "orders": outer_orders} if "orders" in modifier else modifier)
        query.clear()
        query.update(outer)


def _sorted_by(key: Node, query: Node, ambiguous: Collection[str]) -> Node | None:
    """What a key of ORDER BY stands for, in a form that can be part of an expression there. None if we can't tell."""
    items = query.get("select_list")
    if items is None or _is_all(key):
        return None
    if _groups_by_all(query) and (_position_of(key) or len(key.get("column_names", ())) == 1):
        return None  # DuckDB takes no expression of such groups
    if position := _position_of(key):
        if position > len(items) or any(map(_has_star, items[:position])):
            return None
        return _repeatable(items[position - 1])
    if len(key.get("column_names", ())) != 1:
        return key
    name = _label(key)
    for item in reversed(items):
        if item["alias"].lower() == name and not _has_star(item):
            return _repeatable(item)
    for item in items:
        if item["class"] == "COLUMN_REF" and not item["alias"] and _label(item) == name:
            return dict(item)
    for item in filter(_has_star, items):
        if item["class"] != "STAR" or item["alias"]:
            return None
        changed = [each["key"] for each in item["replace_list"]] + [each["value"] for each in item["rename_list"]]
        if name in map(str.lower, changed):
            return None
    return None if name in ambiguous else key


def _repeatable(item: Node) -> Node | None:
    return None if any(function_name(node) in _UNREPEATABLE for node in walk(item)) else item


def _has_star(item: Node) -> bool:
    """Whether it may stand for several columns."""
    unpacked = {id(each["children"][0]) for each in walk(item) if each.get("type") == "OPERATOR_UNPACK"}
    return any(node.get("class") == "STAR" and id(node) not in unpacked for node in outside_subqueries(item))


def _groups_by_all(query: Node) -> bool:
    return query.get("aggregate_handling") == "FORCE_AGGREGATES"


def _meaning(expression: Node) -> list[object]:
    """Equal for two that differ only in their place, their alias, or how they name their columns."""
    ignored = ("alias", "query_location", "query_location_length")
    return [
        _label(node)
        if "column_names" in node
        else {key: part for key, part in node.items() if key not in ignored and not isinstance(part, dict | list)}
        for node in walk(expression)
    ]


def _is_all(key: Node) -> bool:
    return key["class"] == "STAR" and not key["expr"]


def _puts_nan_first(order: Node) -> bool:
    return bool(order["type"] == "DESCENDING" or order["null_order"] == "NULLS FIRST")


def _position(number: int) -> Node:
    literal = {"kind": "INTEGER", "text": str(number)}
    return {"class": "CONSTANT", "type": "VALUE_CONSTANT", "alias": "", "literal": literal}


def _position_of(key: Node) -> int:
    """Of the selected column that it names by number, or else 0."""
    if key.get("literal", {}).get("kind") == "INTEGER":
        return max(int(key["literal"]["text"]), 0)
    return int(key.get("index", 0))


def _label(key: Node) -> str:
    """The name or number that it is, if it is no more than that."""
    return str(key["column_names"][-1].lower() if "column_names" in key else _position_of(key) or "")


def _spell_out_method(call: Node) -> None:
    """`x.max()` becomes `max(x)`."""
    *owner, name = call["qualified_name"]["path"]
    if owner and owner[-1].lower() not in ("main", "system"):
        call["arguments"].insert(0, {"name": "", "expression": column_node(*owner)})
        call.update(schema="", catalog="", qualified_name={"path": [name]})
