"""Which column a name in a query means, and which stored columns that passes on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from registry.base.immutable import immutable
from registry.query.rewrite.syntax import Node, column_node
from registry.query.tables.columns import ValueColumn
from registry.values.names import FieldPath


@dataclass(eq=False)
class Output:
    """A column of a table or subquery."""

    name: str
    origins: tuple[ValueColumn, ...] = ()  # what it passes on unchanged; several after a UNION
    is_mixed: bool = False  # values of mixed types, read as text
    is_hidden: bool = False  # from stars
    nodes: tuple[Node, ...] = ()  # where its query selects an open column
    is_from_pickles: bool = False  # computed from a column that SQL shows as pickles

    @property
    def is_open(self) -> bool:
        return any(column.is_open for column in self.origins)

    @property
    def has_objects(self) -> bool:
        return any(column.has_objects for column in self.origins)

    @property
    def may_hold_pickles(self) -> bool:
        return self.is_from_pickles or any(column.has_objects and column.physical for column in self.origins)


@dataclass
class Outputs:
    known: list[Output]
    has_others: bool = False  # as of a file or a table function, whose columns we don't know

    def named(self, aliases: Sequence[str]) -> "Outputs":
        """As a FROM clause sees them: with these first names, and with a suffix on each name that repeats."""
        if aliases and self.has_others and self.known:
            return Outputs([], True)  # we can't tell which are renamed
        outputs, taken = [], set()
        for position, output in enumerate(self.known or map(Output, aliases)):
            name = wanted = aliases[position] if position < len(aliases) else output.name
            count = 0
            while name.lower() in taken:
                count += 1
                name = f"{wanted}_{count}"
            taken.add(name.lower())
            outputs.append(replace(output, name=name))
        return Outputs(outputs, self.has_others)


@dataclass(eq=False)
class Source:
    """A table in a FROM clause. The sets hold names in lower case."""

    alias: str
    outputs: Outputs
    merged: set[str] = field(default_factory=set)  # by USING, an earlier source stands for these
    unqualified: set[str] = field(default_factory=set)  # these go without the alias, as after a FULL JOIN
    rejoined: set[str] = field(default_factory=set)  # we have turned USING into ON, so the bare name is ambiguous

    def __post_init__(self) -> None:
        self._by_name = {output.name.lower(): output for output in self.outputs.known}

    def get(self, name: str) -> Output | None:
        return self._by_name.get(name.lower())


@immutable
class Reference:
    source: Source
    output: Output
    path: FieldPath = ()
    is_qualified: bool = False

    def node(self) -> Node:
        """Names its column, and can't be taken for an alias."""
        is_bare = not self.is_qualified and self.output.name.lower() in self.source.unqualified
        return column_node("" if is_bare else self.source.alias, self.output.name)


@immutable
class Scope:
    ctes: dict[str, Outputs] = field(default_factory=dict)
    sources: Sequence[Source] = ()
    outer: "Scope | None" = None
    aliases: dict[str, list[str]] = field(default_factory=dict)  # of the selected columns that only rename one
    variables: frozenset[str] = frozenset()  # of lambdas
    computed: frozenset[str] = frozenset()  # aliases that win over a column's bare name here

    def inner(self, sources: Sequence[Source]) -> "Scope":
        return Scope(self.ctes, sources, self)

    def source(self, alias: str) -> Source | None:
        return next((source for source in self.sources if source.alias.lower() == alias.lower()), None)

    def find(self, names: Sequence[str]) -> Reference | None:
        """None for what we don't know, which DuckDB then resolves or refuses."""
        first = names[0].lower()
        if first in self.variables or (first in self.computed and len(names) == 1):
            return None
        if len(names) > 1 and (source := self.source(first)):
            if output := source.get(names[1]):
                return Reference(source, output, tuple(names[2:]), is_qualified=True)
            if source.outputs.has_others:
                return None
        if owners := with_column(self.sources, first):
            return Reference(*owners[0], tuple(names[1:])) if len(owners) == 1 else None
        if any(source.outputs.has_others for source in self.sources):
            return None
        if first in self.aliases:
            return replace(self, aliases={}).find([*self.aliases[first], *names[1:]])
        return self.outer.find(names) if self.outer else None


def with_column(sources: Iterable[Source], name: str) -> list[tuple[Source, Output]]:
    return [(each, output) for each in sources if (output := each.get(name)) and name.lower() not in each.merged]
