"""What can be refused when a stage is defined, and need not wait until its query's time has come."""

import re
from collections.abc import Iterable

from registry.base.config import Config
from registry.base.errors import QueryError, suggest
from registry.define.mapping import MapCall
from registry.inputs.signature import check_names
from registry.query.reduce import ParsedQuery
from registry.query.rewrite.syntax import CLOCKS, clocks_in, draws_sample, written_columns
from registry.query.session import Session
from registry.stages.rows import parsed
from registry.store.format.stages import Recipe
from registry.store.store import Store

_ONLY_MAPS = "A stage's query may read only maps, or nothing could tell when the stage is stale."
_MAKE_A_MAP = "Read the file in a map, as in reg.map(read, [path], name='names'), and read that."
_COMPUTE_IT = "Compute that in the function, with seed= if it is random."
_PURE_TABLES = {"range", "generate_series", "unnest", "repeat", "repeat_row", "json_each", "json_tree"}
# DuckDB may call these consistent, and they are: within one process, or one day.
_OF_THE_MOMENT = {"current_setting", "getenv", "getvariable", "version", "age"}


def no_such_map(name: str, maps: Iterable[str]) -> QueryError:
    advice = _MAKE_A_MAP if "." in name or "/" in name else suggest(name, maps)
    return QueryError(f"The query reads {name!r}, which is no map of this registry. {_ONLY_MAPS} {advice}")


def check_queries(call: MapCall, recipe: Recipe, store: Store, config: Config) -> None:
    with Session(store.files, config) as session:
        readings = {query: parsed(session, query) for query in recipe.queries}
        for reading in readings.values():
            _check_repeatable(session, reading)
    if not recipe.group_by and (queries := [readings[axis.query] for axis in recipe.axes if axis.query]):
        columns = [name for reading in queries for name in written_columns(reading.tree)]
        # DuckDB spells a column as its table does, however the query does.
        spelled = {name.lower(): name for name in call.signature.keywords}
        named = (name if name in spelled.values() else spelled.get(name.lower(), name) for name in columns if name)
        if names := [*call.version.arguments, *(name for name in named if not name.lower().startswith("job_"))]:
            check_names(names)
            call.signature.check(call.version.call, names, is_open=not all(columns))


def _check_repeatable(session: Session, query: ParsedQuery) -> None:
    if draws_sample(query.tree):
        raise QueryError(
            f"The query draws a sample, which would differ from run to run. {_ONLY_MAPS} "
            "Pick rows by value, as in ORDER BY md5(gene) LIMIT 10, or call select on a sample() of the jobs."
        )
    for clock in clocks_in(query.tree):
        raise QueryError(f"The query uses {clock}. {_ONLY_MAPS} Write the date out.")
    if query.functions:
        known = session.rows(
            "SELECT DISTINCT function_name, function_type, stability, macro_definition FROM duckdb_functions()"
        )
        # `+` and the like are inconsistent only for times with a zone, and the session's zone is always the same.
        steady = {name for name, _, stability, _ in known if stability == "CONSISTENT"} | {"error"}
        changing = {name for name, _, stability, _ in known if stability} - steady | _OF_THE_MOMENT | CLOCKS
        for name, kind, _, definition in known:
            if name in query.functions and kind.startswith("table") and name not in _PURE_TABLES:
                raise QueryError(f"The query uses {name}(). {_ONLY_MAPS} {_MAKE_A_MAP}")
            if name in query.functions and changing & {name, *re.findall(r"\w+", definition or "")}:
                raise QueryError(f"The query uses {name}(). {_ONLY_MAPS} {_COMPUTE_IT}")
