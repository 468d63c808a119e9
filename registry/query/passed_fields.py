"""The exact values of the fields that a stage's query passes on, where their leaves don't tell them.

Such a field goes through the query as a token, which is the same for equal values, so that DISTINCT and GROUP BY see
only the field. The value is then taken from the first whole value that has the token.
"""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from registry.query.session import Session
from registry.query.tables import sources
from registry.query.tables.columns import FieldColumn
from registry.store.storage.objects import Objects
from registry.values import arrays
from registry.values.cells import Cell, CellWriter
from registry.values.decode import decode
from registry.values.fields.cells import field_cell
from registry.values.names import FIELDS, NOTES, word_path


class PassedFields:
    def __init__(self, session: Session, columns: Iterable[FieldColumn]) -> None:
        self._session, self._objects = session, Objects(session.files)
        self._writer = CellWriter(self._objects.put, arguments=True, orders=True)
        wholes = [column.wholes() for column in columns if column.is_open and column.has_tokens]
        if wholes:
            session.check_files()
            self._table = session.keep(sources.union(wholes))

    def cells(self, tokens: pa.Array) -> dict[str, pa.Array]:
        """Columns by tag, which are null where there is no token."""
        distinct = tokens.drop_null().unique()
        found = self._look_up(distinct)
        columns = self._writer.columns([found[token] for token in distinct.to_pylist()])
        positions = pc.index_in(tokens, distinct)
        return {tag: column.take(positions) for tag, column in columns.items()}

    def _look_up(self, tokens: pa.Array) -> dict[str, Cell]:
        with self._session.connection.cursor() as cursor:  # the connection itself is busy with the query
            cursor.register("job_tokens", arrays.table_of({"job_token": tokens}))
            first = f"SELECT min(rowid) FROM {self._table} SEMI JOIN job_tokens USING (job_token) GROUP BY job_token"
            wholes = cursor.sql(f"FROM {self._table} WHERE rowid IN ({first})").to_arrow_table()
        return {
            wholes["job_token"][row].as_py(): self._cell(arrays.columns_of(wholes.slice(row, 1)))
            for row in range(len(wholes))
        }

    def _cell(self, whole: dict[str, pa.Array]) -> Cell:
        stored = {name: column[0] for name, column in whole.items() if not column.null_count}
        leaves = {}
        for name in stored.keys() - {NOTES}:
            if name.startswith(f"{FIELDS}:"):
                tag, items = name.removeprefix(f"{FIELDS}:"), stored[name].values
                leaves[tag] = decode({tag: items}, len(items), self._objects.get)
        data = stored["pickle"].as_py() if "pickle" in stored else bytes(self._objects.get(stored["large"].as_py()))
        notes = stored[NOTES].as_py() if NOTES in stored else None
        return field_cell(
            self._writer, word_path(stored["job_path"].as_py()), data, stored[FIELDS].as_py(), notes, leaves
        )
