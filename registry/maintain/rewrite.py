"""Many pieces written as one, checked on the way."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from registry.store import layout
from registry.store.files import Files, random_name, side_by_side
from registry.store.ids import IdSet
from registry.store.model import Piece
from registry.store.parquet import write_parquet
from registry.store.records import read_records, record_schema
from registry.values import arrays
from registry.values.names import MAX_COLUMNS

TARGET_BYTES = 512 << 20
_SMALL_ROWS, _SMALL_BYTES = 1 << 16, 1 << 20  # of a piece that is read ahead, beside others


def batches(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    """Those that go into one file: of one map and version, in job order, and bounded in bytes and columns."""
    batch: list[Piece] = []
    size, columns = 0, set[str]()
    for piece in sorted(pieces, key=lambda piece: (piece.map, piece.version, piece.jobs.start)):
        size, columns = size + piece.file["size"], columns | piece.columns.keys()
        is_full = size > TARGET_BYTES or len(columns) > 3 * MAX_COLUMNS
        if batch and (is_full or (piece.map, piece.version) != (batch[0].map, batch[0].version)):
            yield batch
            batch, size, columns = [], piece.file["size"], set(piece.columns)
        batch.append(piece)
    if batch:
        yield batch


def rewrite(
    source: Files,
    pieces: Sequence[Piece],
    target: Files,
    map_number: int,
    advance: Callable[[int], object],
    renumber: Callable[[Any], Any] = lambda table: table,
) -> Piece:
    """One pass finds the columns that are in use and meets any damage; only then does another write."""
    done, failed, values, schemas = [], [], dict[str, int](), {}
    for table in map(renumber, _records(source, pieces, advance)):
        has_failed = "job_error_kind" in table.column_names and table["job_error_kind"].is_valid()
        failed.append(IdSet.from_arrow(table["job_id"].filter(has_failed)) if has_failed is not False else IdSet())
        done.append(IdSet.from_arrow(table["job_id"]) - failed[-1])
        for field, column in zip(table.schema, table.columns, strict=True):
            if count := len(column) - column.null_count:
                values[field.name], schemas[field.name] = values.get(field.name, 0) + count, field
    schema = record_schema([pa.schema(schemas.values())])
    tables = map(renumber, _records(source, pieces, lambda size: None))
    all_done, all_failed = IdSet.union(done), IdSet.union(failed)
    return Piece(
        map_number,
        pieces[0].version,
        random_name(),
        write_parquet(target, layout.new_results_file(map_number), schema, tables),
        rows=len(all_done) + len(all_failed),
        done=all_done,
        failed=all_failed,
        columns={name: count == len(all_done) for name, count in values.items()},
        objects=tuple(dict.fromkeys(name for piece in pieces for name in piece.objects)),
        seconds=sum(piece.seconds * len(piece.jobs) / piece.rows for piece in pieces),
        started=min(piece.started for piece in pieces),
        ended=max(piece.ended for piece in pieces),
        memory=max(piece.memory for piece in pieces),
    )


def _records(files: Files, pieces: Sequence[Piece], advance: Callable[[int], object]) -> Iterator[Any]:
    def read_ahead(piece: Piece) -> Any:
        if piece.rows <= _SMALL_ROWS and piece.file["size"] <= _SMALL_BYTES:
            return list(read_records(files, piece))
        if not piece.frames:
            files.check(piece.file)  # page checksums don't cover the footer
        return read_records(files, piece)

    for start in range(0, len(pieces), 16):
        some = pieces[start : start + 16]
        for piece, tables in zip(some, side_by_side(read_ahead, some), strict=True):
            for table in tables:
                if piece.chunk is not None:
                    table = table.append_column("job_host", pa.repeat(arrays.texts([piece.host or ""])[0], len(table)))
                    table = table.append_column("job_chunk", arrays.runs([piece.chunk], [len(table)]))
                yield table
            advance(piece.file["size"])
