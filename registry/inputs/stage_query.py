"""A query for later, which stands for a table wherever `map` takes one."""

from registry.store.format.stages import StoredQuery


class Query:
    """What `Jobs.select` returns. Give it to `map`, `grid` or `groups`, or as a value of `const`, to make a stage."""

    __module__ = "registry"

    def __init__(self, stored: StoredQuery, registry: tuple[str, str]) -> None:
        self._stored, self._registry = stored, registry

    def __repr__(self) -> str:
        sql = " ".join((self._stored.sql or "*").split())
        return f"<Query of {', '.join(map(repr, self._stored.above)) or 'no map'}: {sql[:200]}>"

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError(
            "a Query has no rows yet. It can be the whole of map's arguments, a table of grid or groups, "
            "or a value of const, and can't be inside another value"
        )
