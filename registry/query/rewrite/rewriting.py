"""Goes through a query's parse tree, scope by scope, so that `expressions` knows what each name means.

An open column (see `ValueColumn`) stays a struct for as long as it is only passed on: through subqueries, CTEs, joins
and GROUP BY. It is closed, to the value that SQL shows, where it is used or where it leaves the query.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from registry.base.errors import QueryError
from registry.query.rewrite.expressions import Expressions
from registry.query.rewrite.scopes import Output, Outputs, Reference, Scope, Source, with_column
from registry.query.rewrite.syntax import (
    Node,
    Syntax,
    arguments_of,
    column_node,
    function_name,
    outside_subqueries,
    star_path,
    walk,
)

# These give one of their first argument's values as it is.
_PICKING = ("any_value", "arbitrary", "first", "last", "arg_max", "arg_min", "argmax", "argmin", "max_by", "min_by")
_LEFT_SIDE_STAYS = ("INNER", "LEFT", "SEMI", "ANTI")


class Rewriter:
    def __init__(
        self,
        syntax: Syntax,
        table: Callable[[str], Outputs | None],
        params: dict[str, Any],
        *,
        averages_booleans: bool = False,
        keeps_names: bool = False,
        passes_fields: bool = False,
    ) -> None:
        """`table` gives the columns of a table. `keeps_names` costs a little, and is needed if anything changes.

        With `passes_fields`, a field that is selected is passed on as a column is, and can be opened.
        """
        self._passes_fields = passes_fields
        self._syntax, self._table, self._keeps_names = syntax, table, keeps_names
        self.expressions = Expressions(syntax, params, self._closed_query, averages_booleans=averages_booleans)
        self._unnamed = 0
        self.ambiguous: set[str] = set()  # names that several tables of one FROM clause may have

    def query(self, node: Node, scope: Scope) -> Outputs:
        for entry in node["cte_map"]["map"]:
            outputs = self.query(entry["value"]["query_node"], scope).named(entry["value"]["aliases"])
            scope = replace(scope, ctes=scope.ctes | {entry["key"].lower(): outputs})
        if node["type"] == "SELECT_NODE":
            return self._select(node, scope)
        if node["type"] == "SET_OPERATION_NODE":
            return self._set_operation(node, scope)
        if node["type"] == "RECURSIVE_CTE_NODE":
            outputs = self._closed_query(node["left"], scope).named(node["aliases"])
            self._closed_query(node["right"], replace(scope, ctes=scope.ctes | {node["cte_name"].lower(): outputs}))
            return outputs
        return Outputs([], True)

    def close(self, output: Output) -> Output:
        """Have its query select what SQL shows."""
        self.expressions.pass_on(output)
        if output.is_open:
            for node in output.nodes:
                self.expressions.replace(node, self.expressions.whole(output, {**node, "alias": ""}))
        return Output(output.name, is_mixed=output.is_mixed, is_from_pickles=output.may_hold_pickles)

    def _closed_query(self, node: Node, scope: Scope) -> Outputs:
        outputs = self.query(node, scope)
        return Outputs(list(map(self.close, outputs.known)), outputs.has_others)

    def _set_operation(self, node: Node, scope: Scope) -> Outputs:
        sides = [self.query(child, scope) for child in node["children"]]
        has_others, is_by_name = any(side.has_others for side in sides), node["setop_type"] == "UNION_BY_NAME"
        columns: dict[object, list[Output]] = {}
        for side in sides:
            for position, output in enumerate(side.known):
                columns.setdefault(output.name.lower() if is_by_name else position, []).append(output)
        merged = []
        for outputs in columns.values():
            output = Output(outputs[0].name, is_mixed=any(each.is_mixed for each in outputs))
            output.is_from_pickles = any(each.may_hold_pickles for each in outputs)
            if all(each.origins for each in outputs) and not has_others:
                output.origins = tuple(dict.fromkeys(column for each in outputs for column in each.origins))
                output.nodes = tuple(node for each in outputs for node in each.nodes)
                if output.is_open:
                    for column in output.origins:
                        column.is_open = column.is_read_whole = True
            else:
                for each in outputs:
                    self.close(each)
            merged.append(output)
        return Outputs([] if has_others else merged, has_others)

    def _select(self, node: Node, outer: Scope) -> Outputs:
        sources = self._from(node["from_table"], outer, [])
        if len(sources) > 1:
            self.ambiguous |= _shared_names(sources, node["modifiers"])
        items = node["select_list"]
        renames = {item["alias"].lower(): item["column_names"] for item in items if "column_names" in item}
        computed = frozenset(item["alias"].lower() for item in items if "column_names" not in item)
        scope = replace(outer.inner(sources), aliases=renames)
        outputs = Outputs([])
        node["select_list"] = [new for item in items for new in self._item(item, scope, outputs)]
        self.expressions.visit(node["where_clause"], scope)
        for key in node["group_expressions"]:
            self._key(key, scope)
        later = replace(scope, computed=computed)
        self.expressions.visit([node["having"], node["qualify"]], later)
        selected = {output.name.lower() for output in outputs.known}
        for modifier in node["modifiers"]:
            keys = [order["expression"] for order in modifier.get("orders", ())]
            for key in (*keys, *modifier.get("distinct_on_targets", ())):
                names = key.get("column_names", ())
                is_selected = len(names) == 1 and names[0].lower() in selected
                if not is_selected:
                    self._key(key, later)
            self.expressions.visit([modifier.get("limit"), modifier.get("offset")], scope)
        return Outputs(list(map(self.close, outputs.known)), True) if outputs.has_others else outputs

    def _key(self, node: Node, scope: Scope) -> None:
        """An open column groups and sorts as its value does, and grouping by it lets the query select its fields."""
        reference = self.expressions.reference(node, scope)
        if reference and (not reference.path or self.expressions.is_open_field(reference)):
            self._pass_on(node, reference)
        else:
            self.expressions.visit(node, scope)

    def _pass_on(self, node: Node, reference: Reference) -> Output:
        if reference.path:
            return self._pass_on_field(node, reference)
        output = reference.output
        self.expressions.pass_on(output)
        if output.is_open or output.name.lower() in reference.source.rejoined:
            self.expressions.replace(node, reference.node())
        return replace(output, is_hidden=False, nodes=(node,))

    def _pass_on_field(self, node: Node, reference: Reference) -> Output:
        expressions = self.expressions
        origins = tuple(column.field(reference.path) for column in reference.output.origins)
        if any(column.is_open for column in origins):
            for column in origins:
                column.is_open = True
            expressions.replace(node, expressions.open_field(reference))
        else:
            expressions.replace(node, expressions.value(reference))
        return Output("", origins, expressions.is_mixed(reference), nodes=(node,))

    def _item(self, item: Node, scope: Scope, outputs: Outputs) -> list[Node]:
        """What to select in its place. Its columns are added to `outputs`."""
        if item["class"] == "STAR" and not item["columns"] and not item["expr"]:
            return self._star(item, scope, outputs)
        stars = [node for node in outside_subqueries(item) if node.get("class") == "STAR"]
        if stars or (function_name(item) == "unnest" and not item["alias"]):
            outputs.has_others = True
            self.expressions.visit(item, scope)
            for star in stars:
                self._patch_star(star, scope)
            return [item]
        reference = self.expressions.reference(item, scope)
        name = item["alias"] or self._name_of(item, reference)
        if self._keeps_names:
            item["alias"] = name
        picks = function_name(item) in _PICKING and len(item["arguments"]) <= 2 and item["arguments"]
        picked = self.expressions.reference(arguments_of(item)[0], scope) if picks else reference
        if picked and (not picked.path or self._passes(picked)):
            node = arguments_of(item)[0] if picks else item
            if picks:  # the rest of the call, with the value left out of it
                item["arguments"][0]["expression"] = self._syntax.expression("NULL")
                self.expressions.visit(item, scope)
                item["arguments"][0]["expression"] = node
            outputs.known.append(replace(self._pass_on(node, picked), name=name))
        else:
            output = Output(name)
            read_before = self.expressions.pickles_read
            self.expressions.visit(item, scope)
            outputs.known.append(replace(output, is_from_pickles=self.expressions.pickles_read > read_before))
        return [item]

    def _passes(self, field: Reference) -> bool:
        """A field of mixed types is always passed on, so that its numbers can still be told from its texts."""
        return self._passes_fields or self.expressions.is_mixed(field)

    def _name_of(self, item: Node, reference: Reference | None) -> str:
        if reference:
            return (reference.path[-1] or "_") if reference.path else reference.output.name
        if "column_names" in item:
            return str(item["column_names"][-1])
        return self._syntax.name_of(item) if self._keeps_names else ""

    def _star(self, star: Node, scope: Scope, outputs: Outputs) -> list[Node]:
        """The star itself if it will do, else its columns one by one."""
        path = star_path(star)
        source = scope.source(path[0]) if len(path) == 1 else None
        if path and not source:
            return self._fields_star(star, scope, outputs)
        sources = [source] if source else [each for each in scope.sources if "*" not in each.merged]
        excluded = {("", name.lower()) for name in star["exclude_list"]}
        excluded |= {(each["table"].lower(), each["column"].lower()) for each in star["qualified_exclude_list"]}
        replaced, renamed = _replaced_and_renamed(star)
        as_written, items, must_expand = copy.deepcopy(star), [], False
        for each in sources:
            merged = set() if source else each.merged
            must_expand |= bool(each.rejoined) or any(one.is_open or one.is_hidden for one in each.outputs.known)
            if each.outputs.has_others:
                outputs.has_others = True
                names = [*merged, *(name for table, name in excluded if table == each.alias.lower())]
                items.append({**self._syntax.expression("*"), "relation_name": each.alias, "exclude_list": names})
                continue
            for output in each.outputs.known:
                name = output.name.lower()
                if output.is_hidden or name in merged or excluded & {("", name), (each.alias.lower(), name)}:
                    continue
                item = replaced.get(name) or Reference(each, output, is_qualified=bool(source)).node()
                item["alias"] = renamed.get(name, output.name)
                if output.name:
                    items += self._item(item, scope, outputs)
        if must_expand or star != as_written:
            self.expressions.has_changed |= must_expand
            return items if must_expand or self._keeps_names else [as_written]
        return [star]

    def _fields_star(self, star: Node, scope: Scope, outputs: Outputs) -> list[Node]:
        """`cfg.*`: a column for each leaf, named by its path."""
        found = scope.find(star_path(star))
        parent = found and found.output.origins and self.expressions.descend(found, found.path)
        if not parent or not parent.output.has_objects:
            outputs.has_others = True
            return [star]
        origins = parent.output.origins
        leaves = dict.fromkeys(leaf for column in origins for leaf in column.fields.leaves(parent.path))
        origins[0].fields.require_few(parent.path, len(leaves))
        excluded = [name.lower() for name in star["exclude_list"]]
        excluded += [f"{each['table']}.{each['column']}".lower() for each in star["qualified_exclude_list"]]
        replaced, renamed = _replaced_and_renamed(star)
        items = []
        for leaf in leaves:
            name = ".".join(leaf[len(parent.path) :]).replace("\0", "\\0") or "_"
            field = replace(parent, path=leaf)
            if any(f"{name.lower()}.".startswith(f"{other}.") for other in excluded):
                continue
            alias = renamed.get(name.lower(), name)
            if item := replaced.get(name.lower()):
                items += self._item({**item, "alias": alias}, scope, outputs)
            elif self._passes(field):
                items.append({"alias": alias})
                outputs.known.append(replace(self._pass_on_field(items[-1], field), name=alias))
            else:
                items.append({**self.expressions.value(field), "alias": alias})
                outputs.known.append(Output(alias))
        if not items:
            raise origins[0].fields.has_none(parent.path)
        self.expressions.has_changed = True
        return items

    def _patch_star(self, star: Node, scope: Scope) -> None:
        """COLUMNS(*), which we can't spell out, must not show what is hidden or open either."""
        for source in scope.sources:
            if star["expr"] or star["relation_name"].lower() not in ("", source.alias.lower()):
                continue
            named = {name.lower() for name in (*star["exclude_list"], *(each["key"] for each in star["replace_list"]))}
            for output in (output for output in source.outputs.known if output.name.lower() not in named):
                self.expressions.pass_on(output)
                if output.is_hidden:
                    excluded = {"catalog": "", "schema": "", "table": source.alias, "column": output.name}
                    star["qualified_exclude_list"].append(excluded)
                elif output.is_open:
                    value = self.expressions.value(Reference(source, output))
                    star["replace_list"].append({"key": output.name, "value": value})
                self.expressions.has_changed |= output.is_hidden or output.is_open

    def _from(self, node: Node, outer: Scope, before: list[Source]) -> list[Source]:
        """`before` are the sources to its left, which it may refer to."""
        kind, lateral = node["type"], outer.inner(before)
        if kind == "EMPTY":
            return []
        if kind == "JOIN":
            left = self._from(node["left"], outer, before)
            right = self._from(node["right"], outer, [*before, *left])
            self._join(node, left, right, outer.inner([*left, *right]))
            return [*left, *right]
        outputs = Outputs([], True)
        if kind == "BASE_TABLE":
            name = node["table_name"]
            outputs = (not node["schema_name"] and outer.ctes.get(name.lower())) or self._table(name) or outputs
        elif kind == "SUBQUERY":
            outputs = self.query(node["subquery"]["node"], lateral)
        elif kind == "SHOW_REF" and node["query"]:
            self._closed_query(node["query"], outer)
        elif kind == "PIVOT":
            inner = outer.inner(self._from(node["source"], outer, before))
            for source in inner.sources:
                source.unqualified |= {output.name.lower() for output in source.outputs.known}
            self.expressions.visit([node["aggregates"], [each["pivot_expressions"] for each in node["pivots"]]], inner)
        else:
            self.expressions.visit(list(node.values()), lateral)
        if not node["alias"] and kind not in ("BASE_TABLE", "SHOW_REF"):
            self._unnamed += 1
            node["alias"] = function_name(node.get("function") or {}) or f"job_from_{self._unnamed}"
        return [Source(node["alias"] or node["table_name"], outputs.named(node.get("column_name_alias", ())))]

    def _join(self, node: Node, left: list[Source], right: list[Source], scope: Scope) -> None:
        self.expressions.visit(node["condition"], scope)
        names = node["using_columns"]
        if node["ref_type"] == "NATURAL":
            shown = (output.name for source in right for output in source.outputs.known if not output.is_hidden)
            names = [name for name in dict.fromkeys(shown) if with_column(left, name)]
        pairs = [(_owner(left, name), _owner(right, name)) for name in names]
        for name, (first, second) in zip(names, pairs, strict=True):
            for owner in filter(None, (first, second)):
                self.expressions.pass_on(owner[1])
            if second:
                second[0].merged.add(name.lower())
            if first and node["join_type"] not in _LEFT_SIDE_STAYS:
                first[0].unqualified.add(name.lower())
        if node["join_type"] in ("SEMI", "ANTI"):
            for source in right:
                source.merged |= {"*", *(output.name.lower() for output in source.outputs.known)}
        known = [(first, second) for first, second in pairs if first and second]
        is_odd = any(
            a.is_open or b.is_open or a.has_objects != b.has_objects or a.is_mixed != b.is_mixed
            for (_, a), (_, b) in known
        )
        if is_odd and len(known) == len(pairs) and node["join_type"] in _LEFT_SIDE_STAYS:
            self._rejoin(node, known, scope)
        elif name := next((a.name for (_, a), (_, b) in known if a.is_open or b.is_open or _differ(a, b)), None):
            raise QueryError(
                f"In this query, USING can't join on {name!r} in a {node['join_type']} JOIN. "
                f"Write it with ON, as in ON a.{name} = b.{name}."
            )

    def _rejoin(self, node: Node, pairs: Sequence[tuple[tuple[Source, Output], ...]], scope: Scope) -> None:
        """USING would compare structs, or objects with text, so spell it out with ON."""
        tests = []
        for pair in pairs:
            sides = [column_node(source.alias, output.name) for source, output in pair]
            tests.append(self._syntax.expression("job_0 = job_1", *sides))
            pair[0][0].rejoined.add(pair[0][1].name.lower())
        node["condition"], node["using_columns"] = self.expressions.joined("AND", tests), []
        if node["ref_type"] == "NATURAL":
            node["ref_type"] = "REGULAR"
        self.expressions.visit(node["condition"], scope)
        self.expressions.has_changed = True


def _shared_names(sources: list[Source], tree: Any) -> set[str]:
    """Those of its bare names that more than one source may have."""
    names = {node["column_names"][0].lower() for node in walk(tree) if len(node.get("column_names", ())) == 1}
    unknown = sum(source.outputs.has_others for source in sources)
    return {name for name in names if len(with_column(sources, name)) + unknown > 1}


def _differ(first: Output, second: Output) -> bool:
    """Whether only one is of mixed types, or one surely holds objects and the other surely does not."""
    if first.is_mixed != second.is_mixed:
        return True
    return bool(first.origins and second.origins) and first.has_objects != second.has_objects


def _owner(sources: list[Source], name: str) -> tuple[Source, Output] | None:
    """The source that USING takes a column from."""
    if owners := with_column(sources, name):
        return owners[0]
    unknown = [source for source in sources if source.outputs.has_others]
    return (unknown[0], Output(name)) if len(unknown) == 1 else None


def _replaced_and_renamed(star: Node) -> tuple[dict[str, Node], dict[str, str]]:
    """What its REPLACE and its RENAME say, by a column's name in lower case."""
    replaced = {each["key"].lower(): each["value"] for each in star["replace_list"]}
    renamed = {each["key"]["column"].lower(): each["value"] for each in star["rename_list"]}
    return replaced, renamed
