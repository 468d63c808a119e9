"""What expressions mean that SQL alone would refuse or get wrong: dots, objects, mixed types, averages of booleans."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from registry.base.errors import QueryError
from registry.query.parameters import StoredObject, bindable, identity_of
from registry.query.quoting import coalesce, refuse, text
from registry.query.rewrite.scopes import Output, Reference, Scope
from registry.query.rewrite.syntax import Node, Syntax, arguments_of, function_name, replace_node, walk
from registry.query.tables import sql_types
from registry.query.tables.columns import VALUE, FieldColumn
from registry.values.names import FieldPath, escape

# These depend on a type, which DuckDB knows and the parse tree does not tell.
MACROS = {
    "job_number": "(x BOOLEAN) AS x::INTEGER, (x) AS x",
    "job_comparable": "(other BLOB, whole, plain) AS whole, (other, whole, plain) AS plain",
    "job_is_number": r"""(x) AS regexp_full_match(
        typeof(x), 'U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|BIGNUM|FLOAT|DOUBLE|DECIMAL\(.*\)')""",
    # One text for equal numbers. 1 equals 1.0, but past 2**53 several ints would equal one float.
    "job_number_text": """(x) AS coalesce(
        CASE WHEN TRY_CAST(x AS DOUBLE) % 1 = 0 THEN TRY_CAST(x AS HUGEINT)::VARCHAR END,
        TRY_CAST(x AS DOUBLE)::VARCHAR)""",
    "job_sought": "(x) AS CASE WHEN job_is_number(x) THEN job_number_text(x) ELSE x::VARCHAR END",
    "job_offered": """(other, shown, numbers, booleans) AS CASE WHEN job_is_number(other) THEN numbers
        WHEN typeof(other) = 'BOOLEAN' THEN booleans ELSE shown::VARCHAR END""",
}
AVERAGES = ("avg", "mean")

_EQUALITIES = {
    "COMPARE_EQUAL": "job_0",
    "COMPARE_NOTEQUAL": "NOT job_0",
    "COMPARE_NOT_DISTINCT_FROM": "coalesce(job_0, false)",
    "COMPARE_DISTINCT_FROM": "NOT coalesce(job_0, false)",
}
_BY_ORDER = ("min", "max", "least", "greatest", "median")
_BY_ORDER_OF_SECOND = ("arg_min", "arg_max", "min_by", "max_by", "argmin", "argmax")
_PATTERNS = ("~~", "!~~", "~~*", "!~~*", "~~~", "regexp_full_match", "regexp_matches", "starts_with")
_CONTAINS = ("contains", "list_contains", "list_has", "array_contains", "array_has")
_LITERALS: dict[str, Callable[[str], Any]] = {
    "STRING": str,
    "INTEGER": int,
    "NUMERIC": float,
    "BOOLEAN": lambda literal: literal == "true",
    "NULL_LITERAL": lambda _: None,
}
_UNKNOWN: Any = object()


class Expressions:
    """Changes nodes in place, and opens the columns that they need."""

    def __init__(
        self,
        syntax: Syntax,
        params: dict[str, Any],
        subquery: Callable[[Node, Scope], object],
        *,
        averages_booleans: bool,
    ) -> None:
        self._syntax, self._subquery, self._averages_booleans = syntax, subquery, averages_booleans
        self.params = dict(params)
        self.has_changed = False
        self.pickles_read = 0  # goes up with each use of a column that may hold some

    def visit(self, tree: Any, scope: Scope) -> None:
        """Every expression at or below `tree`."""
        if isinstance(tree, list):
            for item in tree:
                self.visit(item, scope)
        elif isinstance(tree, dict):
            if "class" in tree and (new := self._rewritten(tree, scope)):
                self.replace(tree, new)
            elif tree.get("class") == "LAMBDA":
                names = {node["column_names"][0].lower() for node in walk(tree["lhs"]) if "column_names" in node}
                self.visit(tree["expr"], replace(scope, variables=scope.variables | names))
            elif tree.get("class") == "SUBQUERY":
                self._subquery(tree["subquery"]["node"], scope)
                self.visit(tree["child"], scope)
            else:
                self.visit(list(tree.values()), scope)

    def replace(self, node: Node, new: Node) -> None:
        replace_node(node, new)
        self.has_changed = True

    def reference(self, node: Node, scope: Scope) -> Reference | None:
        """For `cfg`, `cfg.lr`, `(cfg).lr` and `cfg['lr']`, with the keys as they are stored."""
        keys: list[str] = []
        while node.get("type") in ("STRUCT_EXTRACT", "ARRAY_EXTRACT"):
            node, key = node["children"]
            if key.get("literal", {}).get("kind") != "STRING":
                return None
            keys.insert(0, key["literal"]["text"])
        if node.get("class") != "COLUMN_REF" or not (found := scope.find(node["column_names"])):
            return None
        return self.descend(found, (*found.path, *keys))

    def descend(self, reference: Reference, written: FieldPath) -> Reference | None:
        """None if it is not a column that we read into."""
        origins = reference.output.origins
        if not written:
            return reference
        if not origins or not (reference.output.has_objects or all(column.is_all_null for column in origins)):
            return None
        problems = []
        for column in origins:
            fields = column.fields
            try:
                return replace(reference, path=fields.find(written))
            except QueryError as problem:
                problems.append(problem)
        raise problems[0]

    def value(self, reference: Reference) -> Node:
        """What SQL shows of a column or field."""
        path, output = reference.path, reference.output
        if not path:
            return self.whole(output, reference.node())
        if self.is_open_field(reference):
            return self._extract(self.open_field(reference), VALUE)
        fields = [column.fields.sql(path).sql for column in output.origins]
        if not any(column.fields.has(path) for column in output.origins):
            return self._syntax.expression("NULL")
        return self._member(reference, ".".join(["job_field", *map(escape, path)]), fields)

    def is_open_field(self, reference: Reference) -> bool:
        fields = [column.passed.get(reference.path) for column in reference.output.origins]
        return bool(fields) and all(field and field.is_open for field in fields)

    def open_field(self, reference: Reference) -> Node:
        for column in reference.output.origins:
            column.is_open, member = True, column.passed[reference.path].member
        return self._extract(reference.node(), member)

    def whole(self, output: Output, node: Node) -> Node:
        self.pass_on(output)
        if not output.is_open:
            return node
        for column in output.origins:
            if column.refusal:
                raise QueryError(column.refusal)
        return self._extract(node, VALUE)

    def pass_on(self, output: Output) -> None:
        if output.may_hold_pickles:
            self.pickles_read += 1
        for column in output.origins:
            column.is_read_whole = True

    def is_mixed(self, reference: Reference) -> bool:
        if reference.path:
            return any(column.fields.sql(reference.path).is_mixed for column in reference.output.origins)
        return reference.output.is_mixed

    def _member(self, reference: Reference, name: str, sql_by_origin: list[str]) -> Node:
        for column, sql in zip(reference.output.origins, sql_by_origin, strict=True):
            column.is_open, column.members[name] = True, sql
        return self._extract(reference.node(), name)

    def _extract(self, struct: Node, member: str) -> Node:
        return self._syntax.expression(f"struct_extract(job_0, {text(member)})", struct)

    def _rewritten(self, node: Node, scope: Scope) -> Node | None:
        """A node to stand for this one, with all below it rewritten. None if only those may need it."""
        if reference := self.reference(node, scope):
            is_ambiguous = reference.output.name.lower() in reference.source.rejoined
            new = self.value(reference)
            return new if reference.path or reference.output.is_open or is_ambiguous else None
        if node["class"] == "COMPARISON":
            return self.comparison(node, scope)
        if node["class"] == "CAST":
            return self._cast(node, scope)
        if node["class"] == "BETWEEN" and self._is_special(node["input"], scope):
            operands = node["input"], node["lower"], node["upper"]
            return self._visited(self._syntax.expression("job_0 >= job_1 AND job_0 <= job_2", *operands), scope)
        if node["type"] in ("COMPARE_IN", "COMPARE_NOT_IN") and any(
            self._is_special(each, scope) for each in node["children"]
        ):
            found = self._among(node["children"][0], node["children"][1:], scope)
            return found if node["type"] == "COMPARE_IN" else self._syntax.expression("NOT job_0", found)
        return self._call(node, scope) if function_name(node) else None

    def _visited(self, node: Node, scope: Scope) -> Node:
        self.visit(node, scope)
        return node

    def _is_object(self, reference: Reference) -> bool:
        if reference.path:
            return any(column.fields.is_node(reference.path) for column in reference.output.origins)
        return reference.output.has_objects

    def _is_special(self, node: Node, scope: Scope) -> bool:
        reference = self.reference(node, scope)
        return reference is not None and (self._is_object(reference) or self.is_mixed(reference))

    def _call(self, node: Node, scope: Scope) -> Node | None:
        name, arguments = function_name(node), arguments_of(node)
        if name in AVERAGES and self._averages_booleans and len(arguments) == 1:
            self.replace(arguments[0], self._syntax.expression("job_number(job_0)", arguments[0]))
        if name in _BY_ORDER:
            for argument in arguments:
                self._require_order(self.reference(argument, scope))
        elif name in _BY_ORDER_OF_SECOND and len(arguments) > 1:
            self._require_order(self.reference(arguments[1], scope))
        if name in _PATTERNS and (reference := self.reference(arguments[0], scope)) and self._is_object(reference):
            self.visit(arguments[1:], scope)
            self.replace(arguments[0], self._plain(reference))
            return node
        if name in _CONTAINS and len(arguments) == 2 and self._is_special(arguments[1], scope):
            if function_name(arguments[0]) == "list_value":
                return self._among(arguments[1], arguments_of(arguments[0]), scope)
            if type(values := self._constant(arguments[0])) in (list, tuple, set, frozenset):
                return self._among(arguments[1], list(map(self._parameter, values)), scope)
        return None

    def _among(self, operand: Node, choices: list[Node], scope: Scope) -> Node:
        tests = [self._visited(self._syntax.expression("job_0 = job_1", operand, each), scope) for each in choices]
        return self.joined("OR", [self._syntax.expression("false"), *tests])

    def joined(self, word: str, tests: list[Node]) -> Node:
        return {**self._syntax.expression(f"true {word} true"), "children": tests} if len(tests) > 1 else tests[0]

    def _cast(self, node: Node, scope: Scope) -> Node | None:
        """A result of mixed types can be cast: each value from its own type."""
        reference = self.reference(node["child"], scope)
        origins = reference.output.origins if reference and not reference.path else ()
        if not reference or not any(column.is_mixed and not column.reads_as_text for column in origins):
            return None
        members = [column.by_type() for column in origins]
        casts = [
            {**node, "alias": "", "child": self._member(reference, name, [each.get(name, "NULL") for each in members])}
            for name in dict.fromkeys(name for each in members for name in each)
        ]
        return {**self._syntax.expression("coalesce(1, 2)"), "children": casts}

    def comparison(self, node: Node, scope: Scope) -> Node | None:
        for own, other in (("left", "right"), ("right", "left")):
            if not (reference := self.reference(node[own], scope)):
                continue
            given, is_equality = self._constant(node[other]), node["type"] in _EQUALITIES
            if not is_equality:
                self._require_order(reference)
            if is_equality and (test := self._equals(reference, given)):
                return self._syntax.expression(_EQUALITIES[node["type"]], test)
            if is_equality and (facing := self.reference(node[other], scope)) and self._are_nodes(reference, facing):
                by_identity = {**node, own: self._identity(reference), other: self._identity(facing)}
                by_fields = {**node, own: self.value(reference), other: self.value(facing)}
                choice = "CASE WHEN job_0 IS NULL OR job_1 IS NULL OR job_0 || job_1 = '' THEN job_2 ELSE job_3 END"
                return self._syntax.expression(choice, by_identity[own], by_identity[other], by_fields, by_identity)
            is_plain_mixture = self.is_mixed(reference) and not self._is_object(reference)
            if is_equality and given is _UNKNOWN and is_plain_mixture and not self._is_special(node[other], scope):
                sides = self._by_kind(reference, self._visited(node[other], scope))
                return {**node, own: sides[0], other: sides[1]}
            if not self._is_object(reference) or given is None or type(given) is bytes:
                continue
            if given is not _UNKNOWN:
                return {**node, own: self._plain(reference)}
            is_blob = (opposite := self.reference(node[other], scope)) and self._is_object(opposite)
            if not is_blob and not reference.path:
                operand = self._visited(copy.deepcopy(node[other]), scope)
                choices = self.value(reference), self._plain_or_refusal(reference)
                chosen = self._syntax.expression("job_comparable(job_0, job_1, job_2)", operand, *choices)
                return {**node, own: chosen, other: operand}
            if not is_blob and all(column.fields.is_valued(reference.path) for column in reference.output.origins):
                return {**node, own: self._plain(reference), other: self._visited(node[other], scope)}
        return None

    def _are_nodes(self, *references: Reference) -> bool:
        return all(reference.path and self._is_object(reference) for reference in references)

    def _identity(self, reference: Reference) -> Node:
        notes = [column.fields.identity(reference.path) for column in reference.output.origins]
        return self._member(reference, ".".join(["job_identity", *map(escape, reference.path), ""]), notes)

    def _equals(self, reference: Reference, given: Any) -> Node | None:
        """Whether an object, or a value of mixed types, equals a constant. None where `=` will do."""
        if given is _UNKNOWN or given is None or type(given) is bytes:
            return None
        if type(given) not in (str, bool, int, float) and self._is_object(reference):
            return self._same_object(reference, given)
        if not self.is_mixed(reference):
            return None
        if reference.path and not isinstance(bindable(given), str | int | float | list):
            return self._same_fields(reference, given)
        if isinstance(bindable(given), int | float):
            return self._syntax.expression("job_0 = job_1", *self._by_kind(reference, self._parameter(given)))
        return self._syntax.expression("job_0 = job_1::VARCHAR", self.value(reference), self._parameter(given))

    def _by_kind(self, mixed: Reference, other: Node) -> tuple[Node, Node]:
        """Two texts to compare, such that a number or a boolean matches only values of its own kind."""
        shown, origins = self.value(mixed), mixed.output.origins
        if origins:
            values = [column.fields.by_tag(mixed.path) if mixed.path else column.cells() for column in origins]
            kinds = []
            for kind, types in {"numbers": sql_types.NUMBERS, "booleans": ("BOOLEAN",)}.items():
                name = ".".join([f"job_{kind}", *map(escape, mixed.path)])
                own = self._member(mixed, name, [_sought(sql_types.of_types(each, types)) for each in values])
                kinds.append(self._syntax.expression("coalesce(job_0::VARCHAR, left(job_1::VARCHAR, 0))", own, shown))
        else:
            reason = (
                f"{mixed.output.name} has mixed types, and here its numbers can't be told from its texts. Compare it "
                "where it is first selected, or with a text."
            )
            kinds = [self._syntax.expression(refuse(reason, "VARCHAR"))] * 2
        offered = self._syntax.expression("job_offered(job_0, job_1, job_2, job_3)", other, shown, *kinds)
        return offered, self._syntax.expression("job_sought(job_0)", other)

    def _same_object(self, reference: Reference, given: Any) -> Node:
        from registry.values.data_pickles import dump_data

        origins = reference.output.origins
        # Asking for the fields raises for results of format 1.
        of_results = [column.fields for column in origins if not column.is_argument]
        is_field = reference.path or any(isinstance(column, FieldColumn) for column in origins)
        if is_field or (of_results and dump_data(given) is not None):  # results that are data have no identity
            return self._same_fields(reference, given)
        stored = self._member(reference, "job_identity", [column.identity() for column in origins])
        return self._syntax.expression("job_0 = job_1", stored, self._parameter(identity_of(given)))

    def _same_fields(self, reference: Reference, given: Any) -> Node:
        from registry.values.fields.outline import identities_of, leaves_of

        path, origins = reference.path, reference.output.origins
        leaves = None if isinstance(given, StoredObject) else leaves_of(given)
        if leaves is None:
            raise self._needs_a_dot(reference, "can't be compared with that value")
        wanted = {(*path, *below): leaf for below, leaf in leaves.items() if leaf is not None}
        stored = dict.fromkeys(leaf for column in origins for leaf in column.fields.leaves(path))
        name = ".".join(["job_present", *map(escape, path)])
        tests = [self._member(reference, name, [column.fields.is_present(path) for column in origins])]
        if not wanted.keys() <= stored.keys():
            tests.append(self._syntax.expression("false"))
        for below, key in identities_of(given).items():
            operands = self._identity(replace(reference, path=(*path, *below))), self._parameter(key)
            tests.append(self._syntax.expression("coalesce(job_0 = job_1, true)", *operands))
        for leaf in stored:
            inner = replace(reference, path=leaf)
            if leaf in wanted:
                operands = self.value(inner), self._parameter(wanted[leaf])
                # As text, a field of one type is never cast to another, which could fail.
                test = self._equals(inner, wanted[leaf]) or self._syntax.expression(
                    "job_0::VARCHAR = job_1::VARCHAR" if type(wanted[leaf]) is str else "TRY(job_0 = job_1)", *operands
                )
                tests.append(self._syntax.expression("coalesce(job_0, false)", test))
            elif not any(other[: len(leaf)] == leaf for other in wanted):
                tests.append(self._syntax.expression("job_0 IS NULL", self.value(inner)))
        return self.joined("AND", tests)

    def _plain(self, reference: Reference) -> Node:
        """The text or number that each of these objects equals."""
        for column in reference.output.origins:
            if not reference.path and column.is_mixed:
                raise QueryError(column.refusal)
            if not column.fields.is_valued(reference.path):
                raise self._needs_a_dot(reference, "holds objects, which equal no text or number")
        return self.value(replace(reference, path=(*reference.path, "value")))

    def _plain_or_refusal(self, reference: Reference) -> Node:
        try:
            return self._plain(reference)
        except QueryError as refusal:
            return self._syntax.expression(refuse(str(refusal), "VARCHAR"))

    def _needs_a_dot(self, reference: Reference, problem: str) -> QueryError:
        fields = reference.output.origins[0].fields
        examples = [fields.dotted(leaf) for leaf in _first(fields.leaves(reference.path), 3)]
        dotted = f"Compare a field, such as {' or '.join(examples)}, or pass" if examples else "Pass"
        return QueryError(f"{fields.dotted(reference.path)} {problem}. {dotted} an equal object in params.")

    def _require_order(self, reference: Reference | None) -> None:
        if reference and self.is_mixed(reference):
            name = ".".join((reference.output.name, *reference.path))
            raise QueryError(
                f"{name} has mixed types, which have no order. Cast it: TRY_CAST({name} AS DOUBLE) is its numbers, "
                f"and {name}::VARCHAR its text."
            )
        if reference and reference.output.has_objects:
            for fields in (column.fields for column in reference.output.origins):
                if fields.has_labels(reference.path):
                    raise QueryError(
                        f"{fields.dotted(reference.path)} holds objects, which have no order. Have the function "
                        "return a number, as float(x) is, or read the values with results()."
                    )

    def _constant(self, node: Node) -> Any:
        if node["class"] == "PARAMETER":
            return self.params.get(node["identifier"].lower(), _UNKNOWN)
        if node["class"] != "CONSTANT":
            return _UNKNOWN
        kind, literal = node["literal"]["kind"], node["literal"].get("text", "")
        try:
            return _LITERALS[kind](literal)
        except (KeyError, ValueError):
            return _UNKNOWN

    def _parameter(self, value: Any) -> Node:
        self.params[name := f"job_{len(self.params)}"] = value
        return {**self._syntax.expression("$job"), "identifier": name}


def _sought(values: list[str]) -> str:
    """SQL for the text by which whichever of these a row has is compared."""
    return coalesce(f"job_sought({sql})" for sql in values or ["NULL"])


def _first(paths: Iterator[FieldPath], count: int) -> list[FieldPath]:
    """As many as can be listed."""
    found: list[FieldPath] = []
    try:
        while len(found) < count and (path := next(paths, None)):
            found.append(path)
    except QueryError:
        pass
    return found
