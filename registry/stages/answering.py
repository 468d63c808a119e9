"""The answers to a stage's queries: as the rows of an axis, as groups, or as a const."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, pairwise

import pyarrow as pa

from registry.base.errors import QueryError
from registry.base.revealing import reveal
from registry.define.call_rows import CallRows
from registry.inputs.arguments import Cells, Columns, answer_columns, streamed
from registry.query.exact import exact_rows
from registry.query.parameters import restored_params
from registry.query.reduce import ParsedQuery
from registry.query.session import Session
from registry.query.views import Views
from registry.store.files import random_name
from registry.store.maps import Axis, Map
from registry.store.snapshot import Snapshot
from registry.store.stage_states import jobs_read, results_of
from registry.store.stages import ConstTable, StoredQuery
from registry.values import arrays
from registry.values.exact_tables import CellsByName, join_cells
from registry.values.table import Table

AnswerBlock = tuple[pa.Table, CellsByName]


def parsed(session: Session, query: StoredQuery) -> ParsedQuery:
    params = restored_params(query.params) if query.params else None
    return ParsedQuery(session, reveal(query.sql), reveal(list(query.by)), params)


class Answerer:
    def __init__(self, rows: CallRows, snapshot: Snapshot) -> None:
        self._rows, self._snapshot = rows, snapshot

    def add_rows(self, query: StoredQuery) -> list[str] | None:
        """As one more axis. Returns its names, or None if it has no rows."""
        with self._blocks(query) as blocks:
            if first := next(blocks, None):
                source = streamed(map(_columns, chain([first], blocks)))
                self._rows.add(source)
                return source.names
        self._add_no_rows()
        return None

    def add_groups(self, query: StoredQuery, by: list[str], map_: Map) -> bool:
        """Returns whether there are any."""
        from registry.inputs.groups.group_answers import AnswerSource

        if table := self._table(query):
            self._rows.split_groups(AnswerSource(table, by), by, map_)
        else:
            self._add_no_rows()
        return bool(table)

    def const_table(self, query: StoredQuery) -> ConstTable:
        from registry.inputs.groups.group_answers import AnswerSource

        table = self._table(query)
        source = AnswerSource(table, [])
        name = self._rows.store.objects.put(memoryview(arrays.to_ipc(table, compressed=True)))
        return ConstTable(source.digest(), (name, *source.objects))

    def _add_no_rows(self) -> None:
        self._rows.add_axis(Axis(0, ()), hashlib.sha256(b"no rows").digest())

    def _table(self, query: StoredQuery) -> pa.Table:
        """Mapped from a temporary file, so that it need not fit in memory."""
        path, ends = os.path.join(self._rows.files.url, f"{random_name()}.arrow"), [0]
        with self._blocks(query, keeps_empty=True) as blocks, open(path, "wb") as file:
            for block in blocks:
                ends.append(ends[-1] + file.write(arrays.to_ipc(join_cells(*block))))
        if len(ends) == 1:
            return arrays.table_of({})
        data = pa.memory_map(path).read_buffer()
        return arrays.stack([arrays.from_ipc(data[start:stop]) for start, stop in pairwise(ends)])

    @contextmanager
    def _blocks(self, query: StoredQuery, *, keeps_empty: bool = False) -> Iterator[Iterator[AnswerBlock]]:
        snapshot, config = self._snapshot, self._rows.config
        # With one thread and its tables in job order, a sum of floats is the same to the last bit.
        with Session(self._rows.store.files, replace(config, duckdb=config.duckdb | {"threads": 1})) as session:
            views = Views(session, snapshot, results_of(snapshot.state, query), (*query.maps, *query.stages))
            try:
                with exact_rows(session, parsed(session, query), views) as (_, blocks):
                    yield (block for block in blocks if keeps_empty or len(block[0]))
            except QueryError:
                # With no result at all to read, the results' columns are not known, and there is nothing to pass on.
                if jobs_read(snapshot.state, query) & snapshot.done or not query.above:
                    raise
                yield iter(())


def _columns(block: AnswerBlock) -> Columns:
    shown, cells = block
    computed = answer_columns(Table(shown.drop_columns(list(cells))))
    return {name: Cells(cells[name], len(shown)) if name in cells else computed[name] for name in shown.column_names}
