"""A name that is both an argument's and a key's of the result. It will do for both only while they are equal."""

from collections.abc import Callable

from registry.query.quoting import text
from registry.query.tables import sql_types
from registry.query.tables.columns import ValueColumn
from registry.values.names import IDENTITY, is_hidden

ARGUMENT_PREFIX = "argument_"


def differs(argument: ValueColumn, key: ValueColumn) -> str:
    """SQL for whether a row has the key, with another value than the argument's."""
    given, returned = argument.cells(), key.cells()
    present, equal = [], []
    for tag, value in returned.items():
        if tag in given and (tag == IDENTITY or not is_hidden(tag)):
            equal.append(f"{given[tag]} = {value}")
        if not is_hidden(tag):
            present.append(f"{value} IS NOT NULL")
            equal += [
                f"{sql_types.own_type(other, given[other])} = {sql_types.own_type(tag, value)}"
                for other in given
                if _are_comparable(tag, other)
            ]
    return f"({' OR '.join(present)}) AND ({' OR '.join(equal) or 'false'}) IS NOT TRUE"


def _are_comparable(tag: str, other: str) -> bool:
    """Two tags whose values may be equal, as an int and a float."""
    if tag == other or is_hidden(other) or {tag, other} & {"none", "large"}:
        return False
    return sql_types.common_type([tag, other]) is not None


def refusing(name: str, job_id: int) -> Callable[[str], str]:
    """A guard that keeps the column's type, and fails only if a query does use the column."""
    reason = (
        f"batchreg: {name!r} is both an argument and a key of the result, and they differ in job {job_id}. Say which "
        f"you mean: result_{name} or {ARGUMENT_PREFIX}{name}. A stage can take either under the old name, as in "
        f"result_{name} AS {name}."
    )
    return lambda sql: f"CASE WHEN job_id >= 0 THEN error({text(reason)}) ELSE {sql} END"
