"""Checks large Parquet files against their checksums, without reading the bulk of columns that a query leaves alone.

Each page's header has the CRC-32 of its body, and CRCs of parts combine into that of the whole. So for a page that is
not read, the recorded CRC stands in for its bytes. Headers and footer are always read, and so are checked too.
Arrow's own check of pages would not do: it covers neither, and one wrong bit there can change an answer.
"""

import functools
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import IO, NamedTuple

from registry.base.process import usable_cores
from registry.base.threads import map_in_threads
from registry.store.storage.files import FileRef, Files
from registry.values.names import parse_column

_STRETCH_BYTES = 32 << 20  # for one thread
_LOCAL_BLOCK = 256 << 10  # stays in the processor's cache
_SMALLEST_SKIP = 128 << 10  # a smaller page is read sooner than it is stepped over
_SMALLEST_SAVING = 1 << 20
_BULKY = ("job_log", "job_exception")  # SQL never shows these
_POLYNOMIAL = 0xEDB88320


class _Stretch(NamedTuple):
    start: int
    stop: int
    is_pages: bool = False  # whole pages, whose bodies need not be read


def check_files(files: Files, refs: Sequence[FileRef], read_columns: Collection[str] | None) -> None:
    """`read_columns` are the physical columns of values that must be checked; None is all."""

    def stretches_of(ref: FileRef) -> list[_Stretch]:
        with files.needed(ref["path"]):
            if files.size(ref["path"]) != ref["size"]:
                files.check(ref)
            return list(_stretches(ref["size"], _unread(files, ref, read_columns)))

    def checksum(ref: FileRef, stretch: _Stretch) -> int:
        def read() -> int:
            with files.open(ref["path"]) as file:
                return _checksum(file, stretch, _LOCAL_BLOCK if files.folder else _STRETCH_BYTES // 4)

        with files.needed(ref["path"]):
            return files.retrying("read", ref["path"], read)

    threads = min(8, 2 * usable_cores()) if files.folder else 16
    planned = list(zip(refs, map_in_threads(stretches_of, refs, threads), strict=True))
    parts = [(ref, stretch) for ref, stretches in planned for stretch in stretches]
    checksums = iter(map_in_threads(lambda part: checksum(*part), parts, threads))
    for ref, stretches in planned:
        crc = 0
        for stretch in stretches:
            crc = _combine(crc, next(checksums), stretch.stop - stretch.start)
        if crc != ref["crc32"]:
            files.check(ref)  # which reads it all, and says what is wrong


def _unread(files: Files, ref: FileRef, read_columns: Collection[str] | None) -> list[_Stretch]:
    """Where the large columns are that need no check."""
    if read_columns is None or ref["size"] < 4 * _SMALLEST_SAVING:
        return []
    import pyarrow as pa
    import pyarrow.parquet as pq

    found = []
    try:
        with files.open(ref["path"]) as file:
            metadata = pq.read_metadata(file)
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                name = chunk.path_in_schema.partition(".")[0]
                is_unread = name not in read_columns and (name in _BULKY or parse_column(name) is not None)
                if is_unread and chunk.total_compressed_size >= _SMALLEST_SAVING:
                    start = chunk.dictionary_page_offset or chunk.data_page_offset
                    found.append(_Stretch(start, start + chunk.total_compressed_size, True))
    except (pa.ArrowException, OSError, ValueError):  # reading it whole will say why
        return []
    return sorted(found)


def _stretches(size: int, unread: list[_Stretch]) -> Iterator[_Stretch]:
    """The whole file, in order."""
    position = 0
    for pages in (*unread, _Stretch(size, size)):
        if position <= pages.start <= pages.stop <= size:
            for start in range(position, pages.start, _STRETCH_BYTES):
                yield _Stretch(start, min(start + _STRETCH_BYTES, pages.start))
            if pages.is_pages:
                yield pages
            position = pages.stop


def _checksum(file: IO[bytes], stretch: _Stretch, block_size: int) -> int:
    crc, position = 0, stretch.start
    while stretch.is_pages and position < stretch.stop:
        file.seek(position)
        head = file.read(256)
        try:
            fields, length = _thrift_struct(head, 0)
            size, recorded = fields[3], fields[4] & 0xFFFFFFFF
        except (LookupError, RecursionError):
            break
        if size < _SMALLEST_SKIP or position + length + size > stretch.stop:
            break
        crc = _combine(zlib.crc32(head[:length], crc), recorded, size)
        position += length + size
    file.seek(position)
    while position < stretch.stop and (block := file.read(min(block_size, stretch.stop - position))):
        crc, position = zlib.crc32(block, crc), position + len(block)
    return crc


def _thrift_struct(data: bytes, position: int) -> tuple[dict[int, int], int]:
    """The integers of a struct in Thrift's compact protocol, by field, and where it ends."""
    integers, field = {}, 0
    while head := data[position]:
        field, kind, position = field + (head >> 4), head & 15, position + 1
        if kind == 12:
            _, position = _thrift_struct(data, position)
        elif kind > 2:  # booleans take no more bytes
            number = shift = 0
            while True:
                number, shift, position = number | (data[position] & 127) << shift, shift + 7, position + 1
                if data[position - 1] < 128:
                    break
            if kind == 8:  # bytes, of that length
                position += number
            else:
                integers[field] = (number >> 1) ^ -(number & 1)
    return integers, position + 1


def _combine(first: int, second: int, second_size: int) -> int:
    """The CRC-32 of two runs of bytes, one after the other."""
    return _multiply(_shift(second_size), first) ^ second if first else second


@functools.lru_cache(maxsize=1024)
def _shift(size: int) -> int:
    """x to the power of the bits in `size` bytes, modulo the CRC's polynomial."""
    if size <= 1:
        return 1 << 31 - 8 * size
    half = _shift(size // 2)
    return _multiply(_multiply(half, half), _shift(size % 2))


def _multiply(left: int, right: int) -> int:
    product = 0
    while left:
        if left & 1 << 31:
            product ^= right
        left, right = left << 1 & 0xFFFFFFFF, right >> 1 ^ (_POLYNOMIAL if right & 1 else 0)
    return product
