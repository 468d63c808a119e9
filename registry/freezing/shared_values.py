"""Large arguments that many calls share. Their pickle is small, and names objects of the registry that hold the rest.

Each call still gets a value of its own, which it may change. Stored pickles call `load` by name.
"""

import mmap
import os
import pickle
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import IO, Any

from registry.base.caches import BoundedCache
from registry.base.errors import RegistryError

_MAPPED = 1 << 20  # bytes; anything smaller is quicker to copy
_MOST_KEPT = 32

get_object: ContextVar[Callable[[str], Any] | None] = ContextVar("get_object", default=None)

# By name, the latest last. An object is kept from its second use, since many are used only once.
_kept = BoundedCache[str, bytes | IO[bytes] | None](_MOST_KEPT)


def load(data: bytes | str, buffers: Sequence[str]) -> Any:
    """`data` is a pickle or the name of one, and `buffers` name the arrays' bytes that were taken out of it."""
    return pickle.loads(_own_copy(data) if isinstance(data, str) else data, buffers=map(_own_copy, buffers))


def _own_copy(name: str) -> Any:
    if (get := get_object.get()) is None:
        raise RegistryError("This value is kept in the objects of its registry, and can only be loaded from there.")
    is_known, kept = name in _kept, _kept.pop(name, None)
    if is_known and kept is None:
        kept = _keep(get(name))
    _kept[name] = kept
    if kept is not None and not isinstance(kept, bytes):
        with suppress(OSError):
            return mmap.mmap(kept.fileno(), 0, access=mmap.ACCESS_COPY)  # pages are copied only if they are written to
    return bytearray(kept if isinstance(kept, bytes) else get(name))


def _keep(data: memoryview) -> bytes | IO[bytes]:
    if len(data) < _MAPPED:
        return bytes(data)
    file = os.fdopen(os.memfd_create("batchreg"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()  # noqa: SIM115
    file.write(data)
    file.flush()
    return file
