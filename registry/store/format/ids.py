"""Sets of job ids, whose cost follows their blocks and not their members."""

import base64
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

MAX_JOBS = 10**10  # in a registry, ever: ids are not reused

_SHIFT = 16
_SIZE = 1 << _SHIFT
_FULL = (1 << _SIZE) - 1  # full blocks share this one object, and are recognised by `is`


class IdSet:
    """Immutable. Each block of 65,536 ids is a Python integer used as a bitmap."""

    __slots__ = ("_blocks", "_length", "_span")

    def __init__(self, blocks: dict[int, int] | None = None) -> None:
        self._blocks = blocks or {}
        self._length: int | None = None
        self._span: tuple[int, int] | None = None  # once it is known to be one: that spares looks at the bitmaps

    @classmethod
    def span(cls, start: int, stop: int) -> "IdSet":
        if start >= stop:
            return cls()
        first, last = start >> _SHIFT, (stop - 1) >> _SHIFT
        blocks = dict.fromkeys(range(first, last + 1), _FULL)
        if stop % _SIZE:
            blocks[last] = (1 << stop % _SIZE) - 1
        if start % _SIZE:
            blocks[first] = blocks[first] >> start % _SIZE << start % _SIZE
        ids = cls(blocks)
        ids._length, ids._span = stop - start, (start, stop)
        return ids

    @classmethod
    def of(cls, ids: Iterable[int]) -> "IdSet":
        maps: dict[int, bytearray] = {}
        for job_id in ids:
            if job_id >> _SHIFT not in maps:
                maps[job_id >> _SHIFT] = bytearray(_SIZE // 8)
            maps[job_id >> _SHIFT][job_id % _SIZE >> 3] |= 1 << (job_id & 7)
        return cls({key: _shared(int.from_bytes(bits, "little")) for key, bits in maps.items()})

    @classmethod
    def union(cls, sets: Iterable["IdSet"]) -> "IdSet":
        blocks: dict[int, int] = {}
        for ids in sets:
            if len(ids._blocks) > 64 and blocks.keys().isdisjoint(ids._blocks):
                blocks.update(ids._blocks)
                continue
            for key, bits in ids._blocks.items():
                before = blocks.get(key)
                blocks[key] = bits if before is None or bits is _FULL else _shared(before | bits)
        return cls(blocks)

    def __or__(self, other: "IdSet") -> "IdSet":
        return IdSet.union((self, other)) if self and other else self or other

    def __and__(self, other: "IdSet") -> "IdSet":
        if self._span and other._span:
            return IdSet.span(max(self._span[0], other._span[0]), min(self._span[1], other._span[1]))
        few, many = sorted((self._blocks, other._blocks), key=len)
        blocks = {}
        for key, bits in few.items():
            if (others := many.get(key)) and (
                kept := others if bits is _FULL else bits if others is _FULL else bits & others
            ):
                blocks[key] = kept
        return IdSet(blocks)

    def __sub__(self, other: "IdSet") -> "IdSet":
        shared = self._blocks.keys() & other._blocks.keys()
        if not shared:
            return self
        if self._span and other._span and other._span[0] <= self._span[0]:
            return IdSet.span(max(self._span[0], other._span[1]), self._span[1])
        blocks = self._blocks.copy()
        for key in shared:
            if other._blocks[key] is not _FULL and (kept := blocks[key] ^ blocks[key] & other._blocks[key]):
                blocks[key] = kept
            else:
                del blocks[key]
        return IdSet(blocks)

    def __len__(self) -> int:
        if self._length is None:
            self._length = sum([_SIZE if bits is _FULL else bits.bit_count() for bits in self._blocks.values()])
        return self._length

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def __contains__(self, job_id: int) -> bool:
        return bool(self._blocks.get(job_id >> _SHIFT, 0) >> job_id % _SIZE & 1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdSet) and self._blocks == other._blocks

    def __reduce__(self) -> tuple[Any, ...]:
        return IdSet.from_json, (self.to_json(),)

    def __hash__(self) -> int:
        return len(self)

    def __iter__(self) -> Iterator[int]:
        for start, stop in self._runs():
            yield from range(start, stop)

    def __repr__(self) -> str:
        return f"IdSet({len(self)} ids)"

    @property
    def start(self) -> int:
        if self._span:
            return self._span[0]
        key = min(self._blocks)
        return (key << _SHIFT) + (self._blocks[key] & -self._blocks[key]).bit_length() - 1

    @property
    def stop(self) -> int:
        if self._span:
            return self._span[1]
        key = max(self._blocks)
        return (key << _SHIFT) + self._blocks[key].bit_length()

    def is_span(self) -> bool:
        if not self._span and self and self.stop - self.start == len(self):
            self._span = self.start, self.stop
        return bool(self._span)

    def at(self, ranks: Sequence[int]) -> list[int]:
        """The ids at these ascending positions, from 0."""
        if self.is_span():
            start = self.start
            return [start + rank for rank in ranks]
        found: list[int] = []
        before = 0
        for key, bits in sorted(self._blocks.items()):
            count = _SIZE if bits is _FULL else bits.bit_count()
            here = ranks[len(found) : bisect_left(ranks, before + count, len(found))]
            if len(here) > 16:
                members = list(IdSet({key: bits}))
                found += [members[rank - before] for rank in here]
            else:
                found += [(key << _SHIFT) + _nth_bit(bits, rank - before) for rank in here]
            before += count
        return found

    def slice(self, start: int, stop: int) -> "IdSet":
        """The ids at positions `start` to `stop`."""
        if start >= min(stop, len(self)):
            return IdSet()
        first, last = self.at([start, min(stop, len(self)) - 1])
        return self & IdSet.span(first, last + 1)

    def windows(self, size: int) -> Iterator["IdSet"]:
        for start in range(0, len(self), size):
            yield self.slice(start, start + size)

    def spans(self, most: int) -> list[tuple[int, int]] | None:
        """The runs of consecutive ids, or None if there are more than `most`."""
        spans: list[tuple[int, int]] = []
        for start, stop in self._runs():
            if spans and spans[-1][1] == start:
                spans[-1] = (spans[-1][0], stop)
            elif len(spans) == most:
                return None
            else:
                spans.append((start, stop))
        return spans

    def _runs(self) -> Iterator[tuple[int, int]]:
        if self.is_span():
            yield self.start, self.stop
            return
        for key, bits in sorted(self._blocks.items()):
            base, stop = key << _SHIFT, 0
            if bits is _FULL:
                yield base, base + _SIZE
                continue
            digits = f"{bits:b}"[::-1] + "0"
            while (start := digits.find("1", stop)) >= 0:
                stop = digits.find("0", start)
                yield base + start, base + stop

    def to_json(self) -> list[list[Any]]:
        """`[start, stop]` for a run of ids, `[start, text]` for a bitmap of scattered ones."""
        if (spans := self.spans(64)) is not None:
            return [list(span) for span in spans]
        items: list[list[Any]] = []
        for key, bits in sorted(self._blocks.items()):
            if (spans := IdSet({key: bits}).spans(8)) is None:
                packed = zlib.compress(bits.to_bytes(_SIZE // 8, "little"))
                items.append([key << _SHIFT, base64.b64encode(packed).decode()])
                continue
            for start, stop in spans:
                items.append([items.pop()[0] if items and items[-1][1] == start else start, stop])
        return items

    @classmethod
    def from_json(cls, items: Iterable[Sequence[Any]]) -> "IdSet":
        sets = []
        for start, rest in items:
            if isinstance(rest, str):
                bits = zlib.decompressobj().decompress(base64.b64decode(rest), _SIZE // 8)
                sets.append(cls({start >> _SHIFT: _shared(int.from_bytes(bits, "little"))}))
            elif 0 <= start <= rest <= MAX_JOBS:
                sets.append(cls.span(start, rest))
            else:
                raise ValueError(f"job ids {start} to {rest} are out of range")
        return sets[0] if len(sets) == 1 else cls.union(sets)

    def to_sequence(self) -> Sequence[int]:
        from registry.values.arrays import view

        return range(self.start, self.stop) if self.is_span() else view(self.to_arrow(), "q")

    def to_arrow(self) -> Any:
        """The ids, ascending."""
        import pyarrow as pa

        from registry.values.arrays import number

        if (spans := self.spans(16)) is not None:
            parts = [pa.arange(*span) for span in spans or [(0, 0)]]
            return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)
        import pyarrow.compute as pc

        parts = []
        for key, bits in sorted(self._blocks.items()):
            flags = pa.Array.from_buffers(pa.bool_(), _SIZE, [None, pa.py_buffer(bits.to_bytes(_SIZE // 8, "little"))])
            parts.append(pc.add(pc.indices_nonzero(flags).view(pa.int64()), number(key << _SHIFT)))
        return pa.concat_arrays(parts)

    @classmethod
    def from_arrow(cls, ids: Any) -> "IdSet":
        """From distinct ids, in any order."""
        import pyarrow as pa
        import pyarrow.compute as pc

        from registry.values.arrays import view, whole

        ids = whole(ids)
        if not len(ids):
            return cls()
        low, high = (bound.as_py() for bound in pc.min_max(ids).values())
        if high - low + 1 == len(ids):
            return cls.span(low, high + 1)
        ids = ids.sort()
        values, blocks, start = view(ids, "q"), {}, 0
        while start < len(values):
            key = values[start] >> _SHIFT
            stop = bisect_left(values, key + 1 << _SHIFT, start)
            if stop - start < 1024:
                blocks.update(cls.of(values[start:stop])._blocks)
            elif stop - start == _SIZE:
                blocks[key] = _FULL
            else:
                flags = pc.is_in(pa.arange(key << _SHIFT, key + 1 << _SHIFT), ids[start:stop])
                blocks[key] = int.from_bytes(flags.buffers()[1][: _SIZE // 8], "little")
            start = stop
        return cls(blocks)

    def keep_rows(self, table: Any) -> Any:
        """The rows of an Arrow table whose `job_id` is in this set."""
        import pyarrow.compute as pc

        if not len(table):
            return table
        low, high = (bound.as_py() for bound in pc.min_max(table["job_id"]).values())
        near = self & IdSet.span(low, high + 1)
        return table if len(near) == high - low + 1 else table.filter(pc.is_in(table["job_id"], near.to_arrow()))


NO_IDS = IdSet()


def _shared(bits: int) -> int:
    return _FULL if bits == _FULL else bits


def _nth_bit(bits: int, rank: int) -> int:
    return bisect_left(range(_SIZE), rank + 1, key=lambda place: (bits & (2 << place) - 1).bit_count())
