"""A stage, as the log holds it. The fields are the format: see docs/format.md."""

from dataclasses import field
from typing import Any

from registry.base.immutable import immutable
from registry.store.format.ids import NO_IDS, IdSet
from registry.store.format.maps import AddedArgument, Axis, Input


@immutable
class NamedRows:
    """The rows that a map's name means in a query."""

    map: str
    jobs: IdSet


@immutable
class StoredQuery:
    sql: str | None
    by: tuple[str, ...] = ()
    params: str = ""  # as JSON
    partial: bool = False
    # Its `results` are these jobs of these maps, and all the rows that these stages have at the time.
    jobs: IdSet = NO_IDS
    maps: tuple[str, ...] = ()
    stages: tuple[str, ...] = ()
    tables: tuple[str, ...] = ()  # the maps that it reads by name
    named_rows: tuple[NamedRows, ...] = ()  # of those of them that it does not read whole

    @property
    def above(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.maps, *self.stages, *self.tables)))


@immutable
class StageAxis:
    """The rows of a query, or else rows that `map` was given and has stored."""

    query: StoredQuery | None = None
    names: tuple[str, ...] = ()
    rows: Axis | None = None
    digest: str = ""


@immutable
class Recipe:
    """All that it takes to work out a stage's rows, with no function at hand."""

    digest: str  # of the next four fields
    axes: tuple[StageAxis, ...]
    group_by: tuple[str, ...] = ()
    const: dict[str, StoredQuery] = field(default_factory=dict)
    rows: Input | None = None  # if `map` was given all its rows, and only its const comes later
    signature: dict[str, Any] = field(default_factory=dict)
    on_change: str = "error"
    track: tuple[str, ...] = ()  # arguments
    new_arguments: tuple[AddedArgument, ...] = ()  # what old jobs would take for a column that its queries may add
    defaults: tuple[AddedArgument, ...] = ()  # what its code takes for an added argument that its queries may lack
    rename: str = ""  # that has made its queries out of date, in words

    @property
    def queries(self) -> list[StoredQuery]:
        return [*(axis.query for axis in self.axes if axis.query), *self.const.values()]

    @property
    def above(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for query in self.queries for name in query.above))


@immutable
class ConstTable:
    digest: str  # of its values
    objects: tuple[str, ...]  # first the table as Arrow IPC, then what its cells refer to; none after a repair


@immutable
class Taken:
    """A stage's rows, as they were last taken."""

    read: str  # a digest of the recipe and of what its queries read; empty after a remove or a repair
    rows: Input
    const: dict[str, ConstTable] = field(default_factory=dict)


@immutable
class DeferredSubmit:
    """A `submit` that waits for its stage's rows."""

    id: str
    root: str  # where the registry was; a copy does not act on it
    request: dict[str, Any]
    is_own: bool = False  # it was made for just this stage, so a submit of more than that leaves it in place
    error: str = ""  # why the rows could not be taken or submitted
    error_read: str = ""  # and of what


@immutable
class Stage:
    recipe: Recipe
    taken: Taken | None = None
    deferred: DeferredSubmit | None = field(default=None, metadata={"key": "held"})
