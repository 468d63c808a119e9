"""What the calls printed, for many jobs at once."""

from collections.abc import Iterator

from registry.store.files import Files, side_by_side
from registry.store.ids import IdSet
from registry.store.model import Piece
from registry.store.records import read_records
from registry.store.snapshot import Snapshot

_SMALL = 1 << 20
_AT_ONCE = 16


def job_logs(files: Files, snapshot: Snapshot, jobs: IdSet) -> Iterator[tuple[int, bytes]]:
    """The id and log of each job that has one. Files of silent calls are not opened."""

    def logs_in(piece: Piece) -> Iterator[tuple[int, bytes]]:
        for table in read_records(files, piece, jobs, ["job_id", "job_log"]):
            if "job_log" in table.column_names:
                for batch in table.drop_null().to_batches(1024):
                    yield from zip(batch["job_id"].to_pylist(), batch["job_log"].to_pylist(), strict=True)

    def begin(piece: Piece) -> Iterator[tuple[int, bytes]]:
        """Small files are read ahead, side by side."""
        return iter(list(logs_in(piece))) if piece.file["size"] <= _SMALL else logs_in(piece)

    pieces = [piece for piece in snapshot.pieces if "job_log" in piece.columns and piece.jobs & jobs]
    pieces.sort(key=lambda piece: piece.jobs.start)
    for start in range(0, len(pieces), _AT_ONCE):
        for logs in side_by_side(begin, pieces[start : start + _AT_ONCE]):
            yield from logs
