"""Pickles of opaque arguments and results."""

import pickle
from typing import Any


def dumps(value: object) -> bytes:
    import cloudpickle

    return bytes(cloudpickle.dumps(value, protocol=5))


def loads(data: bytes | memoryview) -> Any:
    return pickle.loads(data)
