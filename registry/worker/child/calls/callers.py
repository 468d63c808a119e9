"""Which way of calling a map's code asks for."""

from importlib.util import find_spec

from registry.base.errors import RegistryError
from registry.base.process import host
from registry.store.format.maps import Version
from registry.worker.child.calls.caller import CallMaker
from registry.worker.child.calls.single import SingleCalls


def caller_class(version: Version) -> type[CallMaker]:
    if not version.batch:
        return SingleCalls
    if not find_spec("numpy"):
        raise RegistryError(f"batch= needs NumPy, which {host()} lacks. Install it, or map without batch.")
    from registry.worker.child.calls.batches import Batches

    return Batches
