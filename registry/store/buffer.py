"""A chunk's buffer: checksummed frames, of which the sound ones at the front count.

What follows them is either a torn end, which a writer that died in an append leaves, or damage. After a torn end no
call has begun. After damage, nobody knows which have.
"""

import json
import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from registry.base.errors import damaged
from registry.base.immutable import immutable
from registry.store.format.documents import build, to_json
from registry.store.format.ids import MAX_JOBS, NO_IDS, IdSet
from registry.store.format.result_files import ResultFile
from registry.store.storage.files import FileRef, Files
from registry.store.storage.posix import PosixFiles

_MAGIC = b"BRF1"
_HEADER = struct.Struct("<4sIQQ")  # magic, sequence number, lengths of the summary and of the records
_CHECKSUM = struct.Struct("<I")
_READ_AT_ONCE = 32 << 20


@immutable
class Frame:
    data: bytes
    result_file: ResultFile | None  # sums up the records
    calling: int | None  # the job whose call is about to begin
    records: memoryview  # Arrow IPC


@immutable
class Buffer:
    """What is known to be in a buffer."""

    path: str
    frames: int = 0
    size: int = 0
    crc32: int = 0
    total: ResultFile | None = None
    calling: int | None = None  # the last frame's
    announced: IdSet = NO_IDS  # all frames'
    is_damaged: bool = False  # past its sound frames

    @property
    def called(self) -> IdSet:
        """Under run_once, the jobs whose calls may have begun."""
        return IdSet.span(0, MAX_JOBS) if self.is_damaged else self.announced

    @property
    def result_file(self) -> ResultFile | None:
        ref = FileRef(path=self.path, size=self.size, crc32=self.crc32)
        return self.total and replace(self.total, file=ref, frames=self.frames)

    def append(
        self, files: Files, result_file: ResultFile | None, records: Any = b"", calling: int | None = None
    ) -> "Buffer":
        summary = to_json({"piece": result_file, "calling": calling})
        body = b"".join((_HEADER.pack(_MAGIC, self.frames, len(summary), len(records)), summary, records))
        data = body + _CHECKSUM.pack(zlib.crc32(body))
        if isinstance(files, PosixFiles):
            files.append(self.path, data, self.size)
        else:
            files.replace(_segment(self.path, self.frames), data)
        return self._with(Frame(data, result_file, calling, memoryview(b"")))

    def caught_up(self, files: Files) -> "Buffer":
        """Read the frames that have come since."""
        buffer = self
        for reading in _readings(files, self.path, self.frames, self.size):
            for frame in reading.frames:
                buffer = buffer._with(frame)
        return buffer if buffer.is_damaged == reading.is_damaged else replace(buffer, is_damaged=reading.is_damaged)

    def _with(self, frame: Frame) -> "Buffer":
        total = (
            self.total.followed_by(frame.result_file)
            if self.total and frame.result_file
            else self.total or frame.result_file
        )
        crc32 = zlib.crc32(frame.data[: -_CHECKSUM.size], self.crc32)
        calling = NO_IDS if frame.calling is None else IdSet.span(frame.calling, frame.calling + 1)
        size = self.size + len(frame.data)
        return Buffer(self.path, self.frames + 1, size, crc32, total, frame.calling, self.announced | calling)


class _Reading(NamedTuple):
    frames: list[Frame]
    has_more: bool = False
    is_damaged: bool = False


def _segment(path: str, sequence: int) -> str:
    """Where a store without append puts a frame."""
    return f"{path}.{sequence}" if sequence else path


def read_frames(files: Files, path: str) -> Iterator[Frame]:
    """Frames up to the first that is cut, garbled or out of turn."""
    for reading in _readings(files, path, 0, 0):
        yield from reading.frames


def _readings(files: Files, path: str, sequence: int, offset: int) -> Iterator[_Reading]:
    """At least one."""
    while True:
        reading = _read_some(files, path, sequence, offset)
        if not (reading.frames or reading.is_damaged) and sequence and not files.folder:
            reading = _read_some(files, _segment(path, sequence), sequence, 0)
        yield reading
        if not reading.frames or (files.folder and not reading.has_more):
            return
        sequence, offset = sequence + len(reading.frames), offset + sum(len(frame.data) for frame in reading.frames)


def _read_some(files: Files, path: str, sequence: int, offset: int) -> _Reading:
    try:
        return files.retrying("read", path, partial(_read_open, files, path, sequence, offset))
    except FileNotFoundError:
        return _Reading([])


def _read_open(files: Files, path: str, sequence: int, offset: int) -> _Reading:
    frames: list[Frame] = []
    with files.open(path) as file:
        size, start = file.seek(0, 2), offset
        while offset + _HEADER.size <= size:
            if offset - start > _READ_AT_ONCE:
                return _Reading(frames, has_more=True)
            file.seek(offset)
            header = file.read(_HEADER.size).ljust(_HEADER.size)
            magic, number, summary_size, records_size = _HEADER.unpack(header)
            length = _HEADER.size + summary_size + records_size + _CHECKSUM.size
            is_in_turn = magic == _MAGIC and number == sequence + len(frames)
            data = header + file.read(length - _HEADER.size) if is_in_turn and offset + length <= size else b""
            if len(data) != length or not _is_sound(data):
                file.seek(offset)
                rest = file.read(min(size - offset, 8 * _READ_AT_ONCE))
                return _Reading(frames, is_damaged=not _is_torn(rest, sequence + len(frames)))
            summary = json.loads(data[_HEADER.size : _HEADER.size + summary_size])
            result_file = summary["piece"] and build(ResultFile, summary["piece"])
            records = memoryview(data)[_HEADER.size + summary_size : -_CHECKSUM.size]
            frames.append(Frame(data, result_file, summary["calling"], records))
            offset += length
    return _Reading(frames)


def _is_sound(frame: bytes) -> bool:
    return _CHECKSUM.pack(zlib.crc32(memoryview(frame)[: -_CHECKSUM.size])) == frame[-_CHECKSUM.size :]


def _is_torn(rest: bytes, sequence: int) -> bool:
    """Whether this is the start of one frame. After a power cut, zeros may stand for what was not yet written."""
    written = rest.rstrip(b"\0")
    opening = _HEADER.pack(_MAGIC, sequence, 0, 0)[:8]
    if not opening.startswith(written[:8]):
        return False
    if len(written) <= _HEADER.size:
        return True
    _, _, summary_size, records_size = _HEADER.unpack_from(rest)
    length = _HEADER.size + summary_size + records_size + _CHECKSUM.size
    if len(rest) >= length:  # a checksum may end in a zero by chance, but hardly be all zeros
        return bool(len(rest) == length and len(written) <= length - _CHECKSUM.size)
    # It looks cut. So does a whole frame in which one of the lengths is damaged.
    if _HEADER.pack(_MAGIC, sequence + 1, 0, 0)[:8] in rest:
        return False
    both = len(rest) - _HEADER.size - _CHECKSUM.size
    lengths = [(summary_size, both - summary_size), (both - records_size, records_size)]
    headers = [_HEADER.pack(_MAGIC, sequence, *each) for each in lengths if min(each) >= 0]
    return not any(_is_sound(header + rest[_HEADER.size :]) for header in headers)


def counted_frames(files: Files, result_file: ResultFile) -> Iterator[Frame]:
    """The frames of a buffer that count. They were sound once, so any that is not now is damage."""
    seen = 0
    for seen, frame in enumerate(read_frames(files, result_file.file["path"]), 1):
        yield frame
        if seen == result_file.frames:
            return
    problem = f"is missing or damaged: {seen} of its {result_file.frames} frames are sound"
    raise damaged(files.where(result_file.file["path"]), problem)
