"""Files on S3, or anywhere else that fsspec reaches."""

import errno
import io
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import datetime
from typing import IO, Any

import fsspec

from registry.base.errors import RegistryError, StorageError
from registry.store.storage.files import BLOCK, Bytes, Entry, Files, T, Writer, random_name

_TRANSIENT = re.compile(r"Connect|Timeout|HTTPClientError|ResponseStreaming|IncompleteRead|ClientPayload|Disconnected")
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_CODES = ("ConditionalRequestConflict", "RequestTimeout")  # these come with 409 and 400


class RemoteFiles(Files):
    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        self.url = re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", url).rstrip("/")
        self.runs_jobs = url.startswith(("s3://", "s3a://"))
        # An SFTP connection can't serve several threads at once.
        self._turn: AbstractContextManager[object] = nullcontext() if self.runs_jobs else threading.RLock()
        options = dict(storage_options)
        if self.runs_jobs:
            self.retry_waits = (0.2, 1, 2, 4, 8, 15)
            options |= {"use_listings_cache": False, "skip_instance_cache": True}
        try:
            self._fs, root = fsspec.core.url_to_fs(url, **options)
        except ImportError as error:
            extra = "s3" if self.runs_jobs else url.partition(":")[0].replace("ssh", "sftp")
            advice = f"Install batch-registry with the extra [{extra}]." if extra in ("s3", "sftp") else ""
            raise RegistryError(f"Can't open {self.url}: {error}. {advice}") from None
        except ValueError:
            raise
        except Exception as error:
            raise StorageError(
                f"Can't connect to {self.url}: {error}. Check the address and storage_options."
            ) from error
        self._root = root.rstrip("/")

    def retrying(self, verb: str, path: str, action: Callable[[], T]) -> T:
        with self._turn:
            # A cached listing would hide other writers' files. Not every file system takes the option against that.
            self._fs.dircache.clear()
            return super().retrying(verb, path, action)

    def _key(self, path: str) -> str:
        return f"{self._root}/{path}" if path else self._root

    def is_transient(self, error: Exception) -> bool:
        causes = [cause for cause in (error, error.__cause__) if cause]
        return (
            _http_status(error) in _TRANSIENT_STATUSES
            or _s3_code(error) in _TRANSIENT_CODES
            or getattr(error, "errno", None) == errno.EBUSY
            or any(_TRANSIENT.search(kind.__name__) for cause in causes for kind in type(cause).__mro__)
        )

    def open(self, path: str) -> IO[bytes]:
        return _Ranges(self._fs, self._key(path), self._fs.size(self._key(path)))  # type: ignore[return-value]

    def read(self, path: str) -> bytes:
        return bytes(self.retrying("read", path, lambda: self._fs.cat_file(self._key(path))))

    def list(self, folder: str) -> list[str]:
        try:
            keys = self.retrying("list", folder, lambda: self._fs.ls(self._key(folder), detail=False))
        except FileNotFoundError:
            return []
        own = self._key(folder).strip("/")
        return [key.rstrip("/").rpartition("/")[2] for key in keys if key.strip("/") != own]

    def size(self, path: str) -> int:
        return int(self.retrying("read", path, lambda: self._fs.size(self._key(path))))

    def walk(self, folder: str = "") -> Iterator[Entry]:
        # fsspec's own `find` takes a folder that it can't list for an empty one.
        try:
            listed = self.retrying("list", folder, lambda: self._fs.ls(self._key(folder), detail=True))
        except FileNotFoundError:
            return
        for facts in listed:
            path = facts["name"].strip("/").removeprefix(self._root.strip("/")).strip("/")
            if path != folder and facts["type"] == "directory":
                yield from self.walk(path)
            elif path != folder:
                when = facts.get("LastModified") or facts.get("mtime") or facts.get("created") or 0
                yield Entry(path, facts["size"], when.timestamp() if isinstance(when, datetime) else float(when))

    def create(self, path: str, data: Bytes, *, lasting: bool = True) -> bool:
        def put() -> bool:
            try:
                self._fs.pipe_file(self._key(path), data, mode="create", chunksize=5 << 30)
            except OSError as error:
                if not isinstance(error, FileExistsError) and _s3_code(error) != "PreconditionFailed":
                    raise
                return bool(self.read(path) == data)  # a repeated put can collide with its own first try
            return True

        try:
            return self.retrying("create", path, put)
        except FileNotFoundError as error:
            raise self.failure("create", path, error) from error

    @contextmanager
    def writer(self, path: str, *, atomic: bool = False) -> Iterator[Writer]:
        # Spooled, so that an upload that fails can be made again.
        with tempfile.SpooledTemporaryFile(8 * BLOCK) as spool:
            yield Writer(path, spool.write)
            try:
                self.retrying("write", path, lambda: self._upload(spool, path, atomic and not self.runs_jobs))
            except FileNotFoundError as error:
                raise self.failure("write", path, error) from error

    def _upload(self, spool: IO[bytes], path: str, by_rename: bool) -> None:
        key = self._key(f"{path}.{random_name()}.tmp" if by_rename else path)
        size = spool.seek(0, 2)
        spool.seek(0)
        if not self.runs_jobs:
            self._fs.makedirs(key.rpartition("/")[0], exist_ok=True)
        elif size <= 8 * BLOCK:
            self._fs.pipe_file(key, spool.read())
            return
        file = self._fs.open(key, "wb")
        try:
            while block := spool.read(BLOCK):
                file.write(block)
        except BaseException:
            if self.runs_jobs:  # closing would publish half a file
                file.discard()
                file.closed = True
            raise
        file.close()
        if by_rename:
            self._fs.mv(key, self._key(path))

    def rename(self, path: str, new_path: str) -> None:
        self.replace(new_path, self.read(path))
        self.delete(path)

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.retrying("delete", path, lambda: self._fs.rm_file(self._key(path)))

    def make_folder(self, folder: str) -> None:
        """Folders appear with their files."""


def _response(error: Exception) -> dict[str, Any]:
    response = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    return response if isinstance(response, dict) else {}


def _s3_code(error: Exception) -> str:
    return str(_response(error).get("Error", {}).get("Code", ""))


def _http_status(error: Exception) -> object:
    """A proxy's answer has a status, but no code of S3's."""
    return _response(error).get("ResponseMetadata", {}).get("HTTPStatusCode")


class _Ranges(io.RawIOBase):
    """A remote file, read by range requests with no read-ahead."""

    def __init__(self, fs: Any, key: str, size: int) -> None:
        self._fs, self._key, self._size, self._position = fs, key, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._size, self._position + size)
        data: bytes = self._fs.cat_file(self._key, start=self._position, end=stop) if stop > self._position else b""
        self._position += len(data)
        return data


def duckdb_filesystem(files: Files) -> Any:
    """Lets DuckDB read `registry://<path>` through `files`, with its retries, and with no extension to download."""

    class Retried(fsspec.spec.AbstractBufferedFile):  # type: ignore[misc]
        def _fetch_range(self, start: int, end: int) -> bytes:
            def read() -> bytes:
                assert isinstance(files, RemoteFiles)
                return bytes(files._fs.cat_file(files._key(self.path), start=start, end=min(end, self.size)))

            return files.retrying("read", self.path, read)

    class Bridge(fsspec.AbstractFileSystem):  # type: ignore[misc]
        protocol, cachable = "registry", False

        def info(self, path: str, **_: Any) -> dict[str, Any]:
            path = self._strip_protocol(path)
            if path not in sizes:
                sizes[path] = files.size(path)
            return {"name": path, "size": sizes[path], "type": "file"}

        def modified(self, path: str) -> datetime:
            return datetime(2000, 1, 1)  # our files never change

        def _open(self, path: str, mode: str = "rb", **_: Any) -> Any:
            return Retried(self, path, block_size=1 << 20)

    sizes: dict[str, int] = {}
    return Bridge()
