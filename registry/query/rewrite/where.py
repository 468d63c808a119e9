"""`where`: the jobs for which a condition holds."""

import copy
import difflib
import re
from collections.abc import Mapping
from typing import Any

from registry.base.errors import warn
from registry.query.quoting import identifier
from registry.query.rewrite.statement import Statement
from registry.query.rewrite.syntax import CLOCKS, Node, one_statement, replace_node, walk
from registry.query.session import Session
from registry.query.tables.views import Views
from registry.store.format.ids import IdSet

_NEEDS_FACTS = re.compile(
    r"job_(?!id\b|map\b|state\b|outdated\b)|\bcolumns\b|\bselect\b|\bfrom\b|\bjobs\b", re.IGNORECASE
)
_OURS = re.compile(r"job_\w*|jobs")  # never a result's name


class Condition(Statement):
    """A name that is a column of `jobs` means that. Any other may be a column of `results`."""

    _has_results_in_jobs = True

    def __init__(self, session: Session, condition: str, params: Any, tables: Mapping[str, Any] | None) -> None:
        if not isinstance(condition, str):
            raise TypeError(f"where takes an SQL condition, such as 'n > 10', not {condition!r}")
        self._where = f"WHERE (\n{condition}\n)"
        sql = one_statement(session, [f"SELECT job_id FROM jobs {self._where}"])
        super().__init__(session, sql, params, tables, with_facts=bool(_NEEDS_FACTS.search(condition)))

    def jobs(self, views: Views) -> tuple[IdSet, IdSet]:
        """Those for which it holds, and those that it could not judge, for want of results."""
        arguments = {name.lower() for name in views.argument_names}
        known = arguments | views.argument_aliases().keys()
        nodes = [node for node in walk(self.tree) if "column_names" in node]
        others = {name for name in map(_first_name, nodes) if name not in known and not _OURS.fullmatch(name)}
        not_done = views.jobs - views.snapshot.done
        reads_all_results, written = "results" in self.tables, copy.deepcopy(self.tree)
        of_results: set[str] = set()
        if others and views.snapshot.done & views.jobs:
            of_results = self._join_results(views, others)
            written = copy.deepcopy(self.tree)
        elif others and self.tree:
            of_results = self._take_for_null(self.tree, others - CLOCKS, arguments)
        matching = self._matching(views)
        if reads_all_results:
            return matching, not_done
        if not (of_results and not_done and written):
            return matching, IdSet()
        self._leave_out(written["where_clause"], of_results)
        self.reword(self.syntax.sql(written))
        return matching, self._matching(views) & not_done

    def _leave_out(self, test: Node, names: set[str]) -> None:
        """Make each part of a condition hold that reads one of these, so that it holds wherever it yet might."""
        if test["type"] in ("CONJUNCTION_AND", "CONJUNCTION_OR"):
            for part in test["children"]:
                self._leave_out(part, names)
        elif any("column_names" in node and _first_name(node) in names for node in walk(test)):
            always = [node for node in walk(test) if node.get("class") == "PARAMETER"]  # each must still be used
            template = " OR ".join(["true", *(f"job_{slot} IS NULL" for slot in range(len(always)))])
            replace_node(test, self.syntax.expression(template, *always))

    def _matching(self, views: Views) -> IdSet:
        self.prepare(views)
        with self.session.stream(self.sql, self.params) as reader:
            return IdSet.union(IdSet.from_arrow(batch["job_id"]) for batch in reader)

    def _join_results(self, views: Views, names: set[str]) -> set[str]:
        """Returns those of the names that are columns of `results`."""
        columns = [column.name for column in self.table(views, "results").values]
        self.session.columns += columns
        if wanted := [identifier(name) for name in columns if name.lower() in names]:
            results = f"(SELECT job_id, {', '.join(wanted)} FROM results) AS job_results"
            sql = f"SELECT DISTINCT job_id FROM jobs LEFT JOIN {results} USING (job_id) {self._where}"
            self.reword(one_statement(self.session, [sql]))
        return names.intersection(map(str.lower, columns))

    def _take_for_null(self, tree: Node, names: set[str], arguments: set[str]) -> set[str]:
        """With no job done, any name may yet be a result's. One that is nearly an argument's is taken for a slip."""
        slips = {name for name in names if difflib.get_close_matches(name, arguments, cutoff=0.75)}
        names = {name for name in names if name not in slips or name.removeprefix("result_") in arguments}
        enclosed = [node.get("subquery") or node for node in walk(tree) if node.get("class") in ("SUBQUERY", "LAMBDA")]
        inner = set(map(id, walk(enclosed)))
        found = [n for n in walk(tree) if "column_names" in n and id(n) not in inner and _first_name(n) in names]
        taken = set(map(_first_name, found))
        if unknown := sorted(map(repr, taken - {"result"})):
            warn(f"There is no argument {' or '.join(unknown)}, and no job is done. As a result's column it is NULL.")
        for node in found:
            replace_node(node, self.syntax.expression("NULL"))
        if found:
            self.reword(self.syntax.sql(tree))
        return taken


def _first_name(column: Node) -> str:
    return str(column["column_names"][0]).lower()
