"""Takes secrets out of a finished pickle, whatever object held them. Stored pickles call the loaders by name.

A pickle that holds none, which is nearly every one, costs only a search.
"""

import io
import pickle
import re
import struct
import sys
from collections.abc import Callable
from typing import Any

from registry.base import secrets
from registry.base.errors import RegistryError
from registry.base.revealing import reveal

_WIDE = "utf-32-le"  # NumPy's arrays of text
_CODE = re.compile(rb"[c\xe3].\0\0\0", re.DOTALL)  # marshalled: what is typed into the source stays there
_BINARY = re.compile(rb"[\0-\x08]")


def name_in(data: bytes) -> str | None:
    """Of a secret that is in a pickle or in an array's bytes."""
    known = secrets.current()
    return known.name_in(data) or next((name for value, name in known.names.items() if _wide(value) in data), None)


def name_in_buffer(buffer: pickle.PickleBuffer) -> str | None:
    if not secrets.current() or not re.search("[bBsw]", memoryview(buffer).format):  # numbers aren't searched
        return None
    view, step = buffer.raw(), 8 << 20
    blocks = (bytes(view[start : start + step + (64 << 10)]) for start in range(0, len(view), step))
    return next(filter(None, map(name_in, blocks)), None)


def concealed(data: bytes) -> bytes:
    """Whoever loads it gets the values of its own environment."""

    def replacement(value: Any) -> bytes | None:
        if isinstance(value, str):
            return _call("load_text", secrets.conceal(value))
        if _CODE.match(value):
            return None
        marked = secrets.conceal(bytes(value))
        for secret in secrets.current().names:
            marked = marked.replace(_wide(secret), _wide(secrets.conceal(secret)))
        size = len(value) if _is_rigid(value, data) else None
        return _call("load_bytes", marked, size, isinstance(value, bytearray))

    return _rewritten(data, lambda piece: name_in(piece) is not None, replacement)


def hidden(data: bytes) -> bytes:
    """Whoever loads it gets the names. Raises ValueError if a secret is in an array, where a name would not fit."""

    def replacement(value: Any) -> bytes:
        if isinstance(value, str):
            return _literal(secrets.hide(value))
        if isinstance(value, bytearray) or _is_rigid(value, data) or b"numpy" in data:
            raise ValueError("a secret is in binary data")
        return _literal(secrets.hide(value))

    return _rewritten(data, lambda piece: name_in(piece) is not None or secrets.hide(piece) != piece, replacement)


def _is_rigid(value: bytes, whole_pickle: bytes) -> bool:
    """Whether lengths and offsets elsewhere may depend on its length, as those of Arrow's text do."""
    return bool(_BINARY.search(value)) or b"pyarrow" in whole_pickle


def _rewritten(data: bytes, has_secret: Callable[[bytes], bool], replacement: Callable[[Any], bytes | None]) -> bytes:
    """With other opcodes for each text or bytes that holds a secret. There may be several pickles in a row."""
    if not has_secret(data):
        return data
    import pickletools

    file, pieces = io.BytesIO(data), []
    while file.tell() < len(data):
        for opcode, value, start in pickletools.genops(file):
            piece = data[start : file.tell()]
            if isinstance(value, str | bytes | bytearray) and has_secret(piece):
                piece = replacement(value) or piece
            if opcode.name != "FRAME":  # frames are optional, and their lengths would be wrong
                pieces.append(piece)
    return b"".join(pieces)


def _call(loader: str, *arguments: Any) -> bytes:
    function = pickle.GLOBAL + f"{__name__}\n{loader}\n".encode()
    return function + pickle.MARK + b"".join(map(_literal, arguments)) + pickle.TUPLE + pickle.REDUCE


def _literal(value: str | bytes | int | None) -> bytes:
    """Its opcode, with no use of the memo, whose numbering must stay."""
    if isinstance(value, str):
        return pickle.BINUNICODE8 + _literal(value.encode(errors="surrogatepass"))[1:]
    if isinstance(value, bytes):
        return pickle.BINBYTES8 + struct.pack("<Q", len(value)) + value
    return pickle.NONE if value is None else pickle.INT + b"%d\n" % value


def _wide(text: str) -> bytes:
    return text.encode(_WIDE, "surrogatepass")


def load_text(marked: str) -> str:
    try:
        return str(reveal(marked))
    except RegistryError:
        if "__thawed__" in vars(sys.modules["__main__"]):
            raise
        return marked  # outside a job: reading a result needs no key, even if a method of its class uses one


def load_bytes(marked: bytes, size: int | None, is_mutable: int) -> bytes | bytearray:
    text = marked.decode(errors="surrogateescape")
    data = load_text(text).encode(errors="surrogateescape")
    wide_mark = re.escape(_wide(secrets.MARK)) + rb"(?:[^>]...)+>\0\0\0"
    data = re.sub(wide_mark, lambda found: _wide(load_text(found[0].decode(_WIDE))), data)
    if size is not None and len(data) != size and data != marked:
        raise RegistryError(
            "An array or other binary data of the jobs' code held a secret from the environment, whose value here has "
            "another length. Run the script that maps them again, with the new value."
        )
    return bytearray(data) if is_mutable else data
