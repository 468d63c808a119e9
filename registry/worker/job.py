"""What a call can know about itself."""

import math
import numbers
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Any

from registry.base.errors import RegistryError
from registry.store.format import layout
from registry.store.format.maps import Map, Shape, Version
from registry.store.storage.files import Files


class Job:
    """`id`, `attempt` (from 1), `seed` (128 bits, or None), `rng`, `dir` and `spend`."""

    def __init__(self, job_id: int, attempt: int, seed: bytes | None, folder: Callable[[], str]) -> None:
        self.id = job_id
        self.attempt = attempt
        self.seed = None if seed is None else int.from_bytes(seed, "little")
        self._seed, self._folder = seed, folder
        self._spent: dict[str, float] = {}

    def spend(self, /, **amounts: float) -> None:
        """Report what this call has used, as in spend(tokens=812, dollars=0.002), for `limits` and `job_spent`."""
        for name, amount in amounts.items():
            if name == "calls" or not name.isidentifier():
                raise ValueError(f"spend can't take the name {name!r}. Use a plain word; calls are counted for you.")
            if isinstance(amount, bool) or not isinstance(amount, numbers.Real | Decimal):
                raise TypeError(f"spend({name}=...) takes a number, not {amount!r:.60}")
            if not 0 <= float(amount) < math.inf:
                raise ValueError(f"spend({name}=...) takes a finite number that is not negative, not {amount!r}")
        for name, amount in amounts.items():
            self._spent[name] = self._spent.get(name, 0) + float(amount)

    @cached_property
    def rng(self) -> Any:
        """A NumPy Generator of this job's own."""
        try:
            from numpy.random import PCG64, Generator
        except ImportError:
            raise RegistryError("current_job().rng needs NumPy. Install it, or use the module `random`.") from None
        entropy = os.urandom(16) if self._seed is None else blake2b(self._seed).digest()[48:]  # see child/seeding.py
        return Generator(PCG64(int.from_bytes(entropy, "little")))

    @cached_property
    def dir(self) -> Path:
        """A folder of this job's own, kept across attempts and fresh after a reset."""
        folder = Path(self._folder())
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def __repr__(self) -> str:
        return f"<job {self.id}, attempt {self.attempt}>"


_find: Callable[[], Job] | None = None


def current_job() -> Job:
    """The job that is being called: its `id`, `attempt`, `seed`, `rng`, `dir` and `spend`."""
    if _find is None:
        raise RegistryError("current_job() works only inside a job. To run one here, use reg.debug(job_id).")
    return _find()


def set_job_finder(find: Callable[[], Job] | None) -> Callable[[], Job] | None:
    """A finder and not a job, so that calls which never ask pay nothing. Returns the one before."""
    global _find
    before, _find = _find, find
    return before


def job_folder(files: Files, registry_id: str, working_folder: str, job_id: int, epoch: int) -> str:
    # An object store has no folders, so there they go where the workers already share a file system.
    root = files.folder or os.path.join(working_folder, ".batchreg", registry_id)
    return os.path.join(root, layout.job_dir(job_id, epoch))


def runnable(files: Files, map_: Map) -> Version:
    """A map's current code, as it can be run from here."""
    version = map_.versions[map_.version]
    if not version.code:
        raise RegistryError(
            f"The frozen code of map {map_.name!r} was damaged. Run its `map` call again to restore it."
        )
    if map_.replacements:  # so that a warm worker starts a new child, which has nothing of the old data in a cache
        version = replace(version, code=version.code | {"replaced": map_.replacements[-1].commit})
    if map_.shape != Shape():
        version = replace(version, shape=map_.shape)
    if version.code["root"] == files.url:
        return version
    if folder := _folder_in_copy(files, version.code):
        path = [_moved(entry, version.code["folder"], folder) for entry in version.code["path"]]
        return replace(version, code=version.code | {"folder": folder, "path": path})
    if not os.path.isdir(version.code["folder"]):
        with suppress(FileNotFoundError):  # the registry has moved, and its script's folder has stayed behind
            return replace(version, code=version.code | {"folder": os.getcwd()})
    return version


def _folder_in_copy(files: Files, code: dict[str, Any]) -> str | None:
    """The folder that lies to this registry as the script's did to the original, if the two were copied together."""
    if not (files.folder and os.path.isabs(code["root"])):
        return None
    folder = os.path.normpath(os.path.join(files.folder, os.path.relpath(code["folder"], code["root"])))
    # Every registry has folders above it, so the way back must be the same too.
    leads_back = os.path.relpath(files.folder, folder) == os.path.relpath(code["root"], code["folder"])
    return folder if leads_back and os.path.isdir(folder) else None


def _moved(path: str, old_folder: str, new_folder: str) -> str:
    if not Path(path).is_relative_to(old_folder):
        return path
    moved = Path(new_folder, Path(path).relative_to(old_folder))
    return str(moved) if moved.exists() else path  # a virtual environment may have stayed behind
