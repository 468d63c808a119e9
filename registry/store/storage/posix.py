"""Files on a local disk, NFS or Lustre."""

import errno
import fcntl
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, TypeVar

from registry.base.errors import StorageError
from registry.store.storage.files import Bytes, Entry, Files, Writer, random_name

T = TypeVar("T")

_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV)


class PosixFiles(Files):
    folder: str
    retry_waits = (0, 0.05, 0.2, 1, 3)

    def __init__(self, folder: str) -> None:
        self.url = self.folder = os.path.realpath(os.path.expanduser(folder))

    def is_transient(self, error: Exception) -> bool:
        return isinstance(error, OSError) and error.errno == errno.ESTALE

    def open(self, path: str) -> IO[bytes]:
        return self._found(path, lambda: open(self.where(path), "rb"))

    def list(self, folder: str) -> list[str]:
        try:
            return self.retrying("list", folder, lambda: self._found(folder, partial(os.listdir, self.where(folder))))
        except FileNotFoundError:
            return []

    def size(self, path: str) -> int:
        def measure() -> int:
            with self.open(path) as file:  # NFS answers a plain stat from its cache
                return os.fstat(file.fileno()).st_size

        return self.retrying("read", path, measure)

    def _found(self, path: str, action: Callable[[], T]) -> T:
        """NFS remembers for up to a minute that a name was not there. Opening its folder makes it ask the server."""
        try:
            return action()
        except FileNotFoundError:
            if not self._refresh(os.path.dirname(self.where(path))):
                raise
        return action()

    def _refresh(self, folder: str) -> bool:
        """False if the folder is not there."""
        try:
            os.scandir(folder).close()
        except FileNotFoundError:
            if len(folder) < len(self.folder) or not self._refresh(os.path.dirname(folder)):
                return False
            try:
                os.scandir(folder).close()
            except FileNotFoundError:
                return False
        except PermissionError:  # above the registry
            pass
        return True

    def walk(self, folder: str = "") -> Iterator[Entry]:
        for name in self.list(folder):
            path = f"{folder}/{name}" if folder else name
            if name.startswith((".nfs", ".fuse_hidden")):  # deleted, but still open somewhere
                continue
            with suppress(FileNotFoundError):
                facts = self.retrying("read", path, partial(os.lstat, self.where(path)))
                if stat.S_ISDIR(facts.st_mode):
                    yield from self.walk(path)
                else:
                    yield Entry(path, facts.st_size, facts.st_mtime)

    def create(self, path: str, data: Bytes, *, lasting: bool = True) -> bool:
        draft = _draft_of(path)
        with self.writer(draft) as file:
            file.write(data)
        try:
            is_ours = self._link(draft, path, data)
        finally:
            with suppress(OSError):
                os.unlink(self.where(draft))
        if is_ours and lasting:
            self.sync_folder(path)
        return is_ours

    def _link(self, draft: str, path: str, data: Bytes) -> bool:
        try:
            os.link(self.where(draft), self.where(path))
        except OSError as error:
            # NFS can report failure for a link that it made, so the target decides.
            try:
                if self.read(path) != data:
                    return False
            except FileNotFoundError:
                if isinstance(error, FileExistsError):
                    return False
                if error.errno in _NO_LINKS:
                    raise StorageError(
                        f"The file system at {self.url} makes no hard links ({error.strerror}), and a registry needs "
                        "them to let only one writer win. FAT, exFAT and many mounts of cloud storage lack them. "
                        "Put the registry on another file system, or give it an s3:// address.",
                        error.errno,
                    ) from error
                raise self.failure("create, by a hard link,", path, error) from error
        return True

    @contextmanager
    def writer(self, path: str, *, atomic: bool = False) -> Iterator[Writer]:
        target = _draft_of(path) if atomic else path
        descriptor = self._open_new(target, os.O_TRUNC)
        try:
            with self._synced(path, descriptor) as write:
                yield Writer(path, write)
            if atomic:
                self._once(path, lambda: os.replace(self.where(target), self.where(path)))
        except BaseException:
            with suppress(OSError):
                os.unlink(self.where(target))
            raise

    def append(self, path: str, data: Bytes, size: int) -> None:
        """Add durably to a file of `size`. It is closed each time: NFS shows other hosts only what was closed."""
        descriptor = self._open_new(path, os.O_APPEND)
        try:
            with self._synced(path, descriptor) as write:
                write(data)
        except StorageError:
            with suppress(OSError):  # or readers would find it in the cache, and count what is not on disk
                os.truncate(self.where(path), size)
            raise
        if not size:
            self.sync_folder(path)

    @contextmanager
    def _synced(self, path: str, descriptor: int) -> Iterator[Callable[[Bytes], None]]:
        """Gives a function that writes. At the end the file is on disk, and closed."""
        try:
            yield lambda data: self._once(path, lambda: _write_all(descriptor, data))
            self._once(path, lambda: self._sync(descriptor))
        finally:
            self._once(path, lambda: os.close(descriptor))  # NFS may report a failed write only here

    def rename(self, path: str, new_path: str) -> None:
        self.retrying("rename", path, lambda: os.replace(self.where(path), self.where(new_path)))

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.retrying("delete", path, lambda: os.unlink(self.where(path)))

    def make_folder(self, folder: str) -> None:
        self._once(folder, lambda: os.makedirs(self.where(folder), exist_ok=True))

    def _open_new(self, path: str, flags: int) -> int:
        def attempt() -> int:
            return os.open(self.where(path), os.O_WRONLY | os.O_CREAT | flags, 0o666)

        try:
            return self.retrying("write", path, attempt)
        except FileNotFoundError:
            # Only folders inside the registry are made: a late writer must not bring a deleted one back.
            names = path.split("/")[:-1]
            for depth in range(len(names)):
                folder = "/".join(names[: depth + 1])
                if self._once(path, partial(_make_one, self.where(folder))):
                    self.sync_folder(folder)
            return self._once(path, attempt)

    def sync_folder(self, path: str) -> None:
        began = time.monotonic()
        with suppress(OSError):  # not every file system can
            descriptor = os.open(os.path.dirname(self.where(path)), os.O_RDONLY)
            try:
                self._sync(descriptor)
            finally:
                os.close(descriptor)
        self.silences.note_operation(began)

    def _sync(self, descriptor: int) -> None:
        _sync(descriptor)

    def _once(self, path: str, action: Callable[[], T]) -> T:
        began = time.monotonic()
        try:
            return action()
        except OSError as error:
            raise self.failure("write", path, error) from error
        finally:
            self.silences.note_operation(began)


class ScratchFiles(PosixFiles):
    """A temporary folder, which need not outlast a power cut."""

    def _sync(self, descriptor: int) -> None:
        pass


def _draft_of(path: str) -> str:
    return f"{path}.{random_name()}.tmp"


def _make_one(folder: str) -> bool:
    try:
        os.mkdir(folder)
    except FileExistsError:
        return False
    return True


def _sync(descriptor: int) -> None:
    """On macOS, fsync stops at the drive's cache. Network file systems there refuse the full one."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise
    os.fsync(descriptor)


def _write_all(descriptor: int, data: Bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]
