"""The identity of an opaque value."""

import hashlib
import types

from registry.values.pickles import dumps


def fingerprint(value: object) -> bytes:
    if isinstance(value, types.FunctionType):
        value = value.__code__.replace(co_filename="", co_firstlineno=1, co_linetable=b"")
    return hashlib.sha256(dumps(value)).digest()[:16]
