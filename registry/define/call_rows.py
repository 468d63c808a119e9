"""The rows that one call of `map` gives, in a local folder until it is known which of them are new."""

import hashlib
import math
import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from registry.base.config import Config
from registry.base.errors import StorageError
from registry.base.units import show_count
from registry.freezing import pickles
from registry.inputs.arguments import ArgumentSource, keys_source
from registry.store.format import layout
from registry.store.format.ids import MAX_JOBS, IdSet
from registry.store.format.maps import AddedArgument, Axis, Map
from registry.store.storage.files import Files
from registry.store.storage.posix import ScratchFiles
from registry.store.store import Store
from registry.values.names import ARGUMENT, column_name

if TYPE_CHECKING:
    from registry.define.distinct import Distinctness
    from registry.define.stored_rows import JobRows
    from registry.inputs.groups.grouping import Split


class CallRows:
    """Every combination of the rows of its axes; or, once `split_groups` has run, a row for each group."""

    def __init__(self, store: Store, config: Config, *, tells_order: bool) -> None:
        self.store, self.config, self.tells_order = store, config, tells_order
        self.named_code: set[tuple[str, str, bytes]] = set()  # the user's functions and classes that may be in them
        self.filled: set[str] = set()  # the map's added arguments that the call lacks
        self.axes: list[Axis] = []
        self.split: Split | None = None
        self._hash = hashlib.sha256()
        self._digest_of_groups = ""
        self._has_repeats = False
        self._proofs: list[tuple[Axis, Distinctness]] = []
        self._kept: set[str] = set()
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            # A refused or needless split is as large as the table, so it is not left for `clean`.
            if self.split:
                for ref in self.split.files:
                    if ref["path"] not in self._kept:
                        with suppress(StorageError):
                            self.store.files.delete(ref["path"])

    @cached_property
    def files(self) -> Files:
        return ScratchFiles(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="batchreg-")))

    @property
    def count(self) -> int:
        return math.prod(axis.rows for axis in self.axes)

    @property
    def digest(self) -> str:
        return self._digest_of_groups or self._hash.hexdigest()[:32]

    def add(self, source: ArgumentSource, repeats: Sequence[int] | None = None) -> tuple[Axis, bytes]:
        """Read one more axis. `repeats` number each row among those equal to it, if the caller counts them."""
        if (numbers := source.numbers) is not None:
            axis = Axis(len(numbers), (column_name(ARGUMENT, source.names[0], "int"),), numbers.start, numbers.step)
            digest = repr((source.names, len(numbers), numbers.start, numbers.step)).encode()
        else:
            from registry.define.distinct import Distinctness
            from registry.define.stored_rows import spool

            proof = Distinctness()
            axis, digest = spool(source, self.files, self.store.objects.put, self.tells_order, repeats, proof.watch)
            self._proofs.append((axis, proof))
            self.named_code |= pickles.named_code
            self._has_repeats = repeats is not None
        self.add_axis(axis, digest)
        return axis, digest

    def add_axis(self, axis: Axis, digest: bytes) -> None:
        """One whose files are in `files` already."""
        self.axes.append(axis)
        self._hash.update(digest)
        check_size(self.count)

    def add_stored(self, axis: Axis, digest: str) -> None:
        """One whose files are in the registry."""
        stored = self.store.files
        copies = (self.files.receive(os.path.basename(ref["path"]), stored.checked_blocks(ref)) for ref in axis.files)
        self.add_axis(replace(axis, files=tuple(copies)), bytes.fromhex(digest))

    def fill(self, argument: AddedArgument) -> None:
        """Give every row the first value of this argument, which the call does not pass."""
        if argument.name not in self.filled:
            self.filled.add(argument.name)
            vars(self).pop("numbered", None)
            self.add_stored(argument.values[0].axis, argument.values[0].digest)

    def split_groups(self, table: Any, by: list[str], map_: Map) -> None:
        """It reads no further than the table's digest if the map knows that, and splits at most once."""
        from registry.inputs.groups.grouping import split_groups

        if self.split is None:
            split = split_groups(table, by, self.store.files, layout.jobs(map_.number), map_.inputs.__contains__)
            self._digest_of_groups = split if isinstance(split, str) else split.digest
            if not isinstance(split, str):
                self.split = split
                self.add(keys_source(split.keys))

    def published(self, axis: Axis, map_: Map) -> Axis:
        """One of its axes, with its files copied to the registry."""
        files = self.store.files
        self.refuse_secrets([axis])
        refs = (files.receive(layout.new_jobs_file(map_.number), self.files.checked_blocks(ref)) for ref in axis.files)
        return replace(axis, files=tuple(refs))

    def refuse_secrets(self, axes: Sequence[Axis], new: IdSet | None = None) -> None:
        """Of all rows, or of the `new` ones: an earlier release may have stored the others."""
        from registry.define.stored_rows import refuse_secrets
        from registry.store.storage.parquet import ParquetReader

        readers = (ParquetReader(self.files, ref) for axis in axes for ref in axis.files)
        try:
            refuse_secrets(reader.read(group) for reader in readers for group in range(len(reader)))
        except ValueError:
            if new is None:
                raise
            refuse_secrets(self.numbered.only(new).tables())

    def keep(self, paths: Iterable[str]) -> None:
        """A commit may name these."""
        self._kept.update(paths)

    @cached_property
    def numbered(self) -> "JobRows":
        from registry.define.matching import with_repeats
        from registry.define.stored_rows import JobRows

        rows = JobRows.of(self.files, self.axes, self.count)
        if self._has_repeats:
            return rows
        return with_repeats(rows, self.files, self.config, [axis for axis, proof in self._proofs if proof.is_proven()])


def check_size(count: int) -> None:
    if count > MAX_JOBS:
        raise ValueError(
            f"That makes {show_count(count, 'job')}, and a registry holds at most {MAX_JOBS:,}. "
            "Let each call do more of the work."
        )
