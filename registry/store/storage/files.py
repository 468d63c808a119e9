"""The few file operations that a registry needs, with the same meaning on every store.

Paths are relative to the registry. FileNotFoundError means that a file is not there now, whatever is cached;
every other failure is a StorageError.
"""

import errno
import io
import os
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import IO, Any, NamedTuple, TypedDict, TypeVar

from registry.base.clocks import Silences
from registry.base.errors import StorageError, damaged
from registry.base.threads import map_in_threads

T = TypeVar("T")
R = TypeVar("R")
Bytes = bytes | bytearray | memoryview

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
BLOCK = 4 << 20


class FileRef(TypedDict):
    """A finished file, as the log names it."""

    path: str
    size: int
    crc32: int


class Entry(NamedTuple):
    path: str
    size: int
    modified: float


class Writer(io.RawIOBase):
    """A new file that keeps its own checksum."""

    def __init__(self, path: str, sink: Callable[[Bytes], object]) -> None:
        self.ref = FileRef(path=path, size=0, crc32=0)
        self._sink = sink

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        self._sink(view)
        self.ref["size"] += len(view)
        self.ref["crc32"] = zlib.crc32(view, self.ref["crc32"])
        return len(view)

    def tell(self) -> int:
        return self.ref["size"]


class Files(ABC):
    url: str  # where the registry is; holds no password
    folder: str | None = None  # the same as a local path, if it is one
    runs_jobs = True  # `create` has exactly one winner
    is_proven_exclusive = False  # a probe has shown that
    retry_waits: tuple[float, ...] = ()

    def __getstate__(self) -> dict[str, object]:
        """For a process that a call spawns, which has a clock of its own."""
        return {name: value for name, value in vars(self).items() if name != "silences"}

    @abstractmethod
    def open(self, path: str) -> IO[bytes]:
        """Open for reading and seeking. Use it within `retrying`, which also covers the reads."""

    @abstractmethod
    def list(self, folder: str) -> list[str]:
        """The names in a folder, which need not exist, without asking about each."""

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def walk(self, folder: str = "") -> Iterator[Entry]:
        """Every file below a folder."""

    @abstractmethod
    def create(self, path: str, data: Bytes, *, lasting: bool = True) -> bool:
        """Publish a whole file unless it exists. `data` must be unique to the caller, who may have to recognise it.

        Unless it must be `lasting`, a power cut may take the file away again, whole.
        """

    @abstractmethod
    def writer(self, path: str, *, atomic: bool = False) -> AbstractContextManager[Writer]:
        """Write a file, durable once the block ends. Unless `atomic`, it may be seen, or left, half written."""

    @abstractmethod
    def rename(self, path: str, new_path: str) -> None: ...

    @abstractmethod
    def delete(self, path: str) -> None:
        """Delete a file, if it is there."""

    @abstractmethod
    def make_folder(self, folder: str) -> None: ...

    @abstractmethod
    def is_transient(self, error: Exception) -> bool: ...

    @cached_property
    def silences(self) -> Silences:
        """Of those who write here."""
        return Silences()

    def sync_folder(self, path: str) -> None:  # noqa: B027
        """Make the name of a new file survive a power cut. Do that before publishing anything that names it."""

    def read(self, path: str) -> bytes:
        def read_all() -> bytes:
            with self.open(path) as file:
                return file.read()

        return self.retrying("read", path, read_all)

    def replace(self, path: str, data: Bytes) -> FileRef:
        with self.writer(path, atomic=True) as file:
            file.write(data)
        return file.ref

    def blocks(self, path: str) -> Iterator[bytes]:
        """A file's content, in bounded memory."""
        offset = 0

        def read_block() -> bytes:
            with self.open(path) as file:
                size = file.seek(0, 2)
                file.seek(offset)
                return file.read(max(0, min(4 * BLOCK, size - offset)))

        while block := self.retrying("read", path, read_block):
            offset += len(block)
            yield block
            if len(block) < 4 * BLOCK:
                return

    def checked_blocks(self, ref: FileRef) -> Iterator[bytes]:
        """A finished file's content. After the last block, it raises if that was not as written."""
        size = crc32 = 0
        with self.needed(ref["path"]):
            for block in self.blocks(ref["path"]):
                size, crc32 = size + len(block), zlib.crc32(block, crc32)
                yield block
        if size != ref["size"]:
            raise damaged(self.where(ref["path"]), f"has {size:,} bytes, not the {ref['size']:,} that were written")
        if crc32 != ref["crc32"]:
            raise damaged(self.where(ref["path"]), "does not match its checksum")

    def check(self, ref: FileRef) -> None:
        for _ in self.checked_blocks(ref):
            pass

    def receive(self, path: str, blocks: Iterable[bytes], *, atomic: bool = False) -> FileRef:
        with self.writer(path, atomic=atomic) as file:
            for block in blocks:
                file.write(block)
        return file.ref

    def where(self, path: str) -> str:
        return f"{self.url}/{path}" if path else self.url

    def retrying(self, verb: str, path: str, action: Callable[[], T]) -> T:
        """Do something that is safe to repeat, through stale handles and brief outages."""
        waits = iter(self.retry_waits)
        while True:
            began = time.monotonic()
            try:
                return action()
            except FileNotFoundError:
                raise
            except Exception as error:
                if not self.is_transient(error):
                    if isinstance(error, OSError):
                        raise self.failure(verb, path, error) from error
                    raise
                if (wait := next(waits, None)) is None:
                    raise self.failure(verb, path, error) from error
                time.sleep(wait)
            finally:
                self.silences.note_operation(began)

    def failure(self, verb: str, path: str, error: Exception) -> StorageError:
        number = getattr(error, "errno", None)
        if number in NO_SPACE:
            advice = "Free some space or quota, then run it again; what was saved is kept."
        elif verb == "read":
            advice = "Try again; if it persists, `batchreg verify` (or reg.verify()) shows which jobs that affects."
        else:
            advice = "Check that the storage is reachable and that you may use it, then run it again."
        cause = f"{os.strerror(number)} ({errno.errorcode[number]})" if number in NO_SPACE else str(error)
        return StorageError(f"Could not {verb} {self.where(path)}: {cause}. {advice}", number)

    @contextmanager
    def needed(self, path: str) -> Iterator[None]:
        """Within this block, a missing file is damage."""
        try:
            yield
        except FileNotFoundError:
            raise damaged(self.where(path), "is missing") from None


def read_end(files: Files, path: str, size: int = 16384) -> str | None:
    """The last bytes of a file, as text. None if it is not there."""

    def read() -> str:
        with files.open(path) as file:
            file.seek(max(0, file.seek(0, 2) - size))
            return file.read().decode(errors="replace")

    try:
        return files.retrying("read", path, read)
    except FileNotFoundError:
        return None


def side_by_side(action: Callable[[T], R], items: Iterable[T], threads: int = 16) -> list[R]:
    """`map` for file operations. Threads take over once those prove slow; on a local disk they would only cost."""
    work, done, began = list(items), list[R](), time.monotonic()
    while len(done) < len(work) and (len(work) - len(done) < 4 or time.monotonic() - began < 0.002 + 0.001 * len(done)):
        done.append(action(work[len(done)]))
    return done + map_in_threads(action, work[len(done) :], threads)


def random_name() -> str:
    return os.urandom(8).hex()
