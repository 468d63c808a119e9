"""Brings frozen code back to life."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from registry.base.errors import RegistryError
from registry.store.objects import Objects
from registry.values.pickles import loads

Thawed = tuple[Callable[..., Any], dict[str, Any]]


def check_python(record: Mapping[str, Any]) -> None:
    here = f"{sys.version_info.major}.{sys.version_info.minor}"
    if record["python"] != here:
        raise RegistryError(f"The code was frozen by Python {record['python']}, but {os.uname().nodename} has {here}.")


def thaw(record: Mapping[str, Any], objects: Objects) -> Thawed:
    bundle = objects.get(record["bundle"])
    os.chdir(record["folder"])
    sys.path[:] = record["path"]
    fn, const = loads(bundle)
    return fn, const


@contextmanager
def thaw_here(record: Mapping[str, Any], objects: Objects) -> Iterator[Thawed]:
    folder, path = os.getcwd(), sys.path[:]
    try:
        yield thaw(record, objects)
    finally:
        os.chdir(folder)
        sys.path[:] = path
