"""The options of `submit`, checked, with the site's settings filled in."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from registry.base import secrets
from registry.base.backend import Backend, backend_named
from registry.base.config import Config
from registry.base.errors import suggest
from registry.base.immutable import immutable
from registry.base.resources import at_levels, parse_resources
from registry.dispatch import launching
from registry.dispatch.submit.options import OPTIONS
from registry.store.format.documents import build, to_json
from registry.store.format.submissions import Options

MAX_CHUNKS = 100_000

_CHECKS = {option.name: option.check for option in OPTIONS}
_FOR_WORKERS = {field.name: field.default for field in fields(Options)}


@immutable
class Request:
    """A stage keeps its request in the log, so these fields are part of the format."""

    backend: Backend
    options: Options
    chunks: int | None = None
    chunk_size: int | None = None
    cost: str | None = None
    workers: int | None = None  # None is one for each chunk
    unattended: bool | None = None  # None: neither the call nor the settings say
    pool: str = ""  # the warm workers that run it, if they are still there
    named: tuple[str, ...] = ()  # the options that the caller gave, other than at their defaults

    def chunks_for(self, jobs: int) -> int:
        if self.chunk_size:
            return math.ceil(jobs / self.chunk_size)
        # Enough that no worker idles long at the end, and few enough that their files cost little.
        slots = self.workers and self.workers * self.options.processes
        usual = max(min(16 * slots, max(1000, 2 * slots)) if slots else 100 * self.options.processes, jobs // 10**6)
        return min(jobs, self.chunks or min(usual, MAX_CHUNKS))

    def for_calls_in_flight(self, maps: int, jobs: int, concurrency: int) -> "Request":
        """One process does for many calls. Its flights run out at the end of each chunk, so chunks are long."""
        workers = self.workers if self.pool or "workers" in self.named else 1
        fewest = maps * (workers or 1) * self.options.processes
        most = max(fewest, jobs // (20 * concurrency))
        asked = self.chunks_for(jobs) if self.chunks or self.chunk_size else None
        # With workers=0, only whoever starts them knows how many there will be.
        chunks = (asked or most) if self.workers == 0 else min(asked or fewest, most)
        return replace(self, workers=workers, chunks=chunks, chunk_size=None)

    def workers_for(self, chunks: int) -> int:
        wanted = chunks if self.workers is None else self.workers
        return self.options.in_whole_jobs(min(wanted, math.ceil(chunks / self.options.processes)))

    def to_json(self) -> dict[str, Any]:
        """JSON values. Equal requests give equal ones."""
        return dict(json.loads(to_json(vars(self) | {"backend": launching.describe(self.backend)})))

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Request":
        """Raises RegistryError if its backend is not installed here."""
        return build(cls, {**record, "backend": launching.restore(record["backend"])})


def make_request(config: Config, given: Mapping[str, Any]) -> Request:
    """`given` has the arguments of `submit` by name; those left out take their defaults."""
    for name in given.keys() - _CHECKS.keys():
        raise TypeError(f"submit has no option {name!r}. {suggest(name, _CHECKS)}")
    checked = {name: _CHECKS[name](value, name) for name, value in given.items() if value is not None}
    if "chunks" in checked and "chunk_size" in checked:
        raise ValueError("Give chunks or chunk_size, not both")
    own = checked.get("resources", {})
    resources = parse_resources({**config.resources, **own} if isinstance(own, Mapping) else own)
    site: dict[str, Any] = {"lost_after": config.lost_after, "launch_limit": config.launch_limit, "logs": config.logs}
    settings = {name: value for name, value in checked.items() if name in _FOR_WORKERS and name != "resources"}
    backend = choose_backend(config, checked.get("backend"))
    if resources.get("nodes", 1) > 1 and not backend._takes_nodes:
        raise ValueError(
            f"Only Slurm takes the resource nodes, and not {type(backend).__name__}. Submit with workers=0, and have "
            "your own job run `batchreg work` on each of its nodes."
        )
    if resources.get("nodes") == 1:
        del resources["nodes"]
    workers = checked["workers"] if "workers" in checked else backend._default_workers(at_levels(resources, {}))
    if config.max_workers:
        most = max(1, config.max_workers - config.max_workers % resources.get("nodes", 1))
        workers = most if workers is None else min(workers, most)
    return Request(
        backend,
        Options(secrets.conceal(resources), **settings, **site),
        checked.get("chunks"),
        checked.get("chunk_size"),
        checked.get("cost"),
        workers,
        checked.get("unattended", config.unattended),
        named=tuple(sorted(name for name, value in checked.items() if value not in (_FOR_WORKERS.get(name), {}))),
    )


def choose_backend(config: Config, backend: str | Backend | None) -> Backend:
    if isinstance(backend, Backend):
        return backend
    if not isinstance(backend, str | None):
        raise TypeError(f"backend must be a name such as 'slurm', or an instance of Backend, not {backend!r}")
    name = config.backend if backend is None else backend
    return backend_named(name, config.backends.get(name, {}))
