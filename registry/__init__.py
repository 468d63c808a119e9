"""Run one function millions of times: durable results, named failures, SQL over the answers."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from registry.stored_names import MovedModules

if TYPE_CHECKING:
    from registry.adapters.command import command
    from registry.api.jobs import Jobs
    from registry.api.registry import Registry
    from registry.base.backend import Backend, WorkerState
    from registry.base.errors import ChangedError, IncompleteError, RegistryError
    from registry.display.status import Status
    from registry.inputs.specs import grid, groups, rows
    from registry.inputs.stage_query import Query
    from registry.values.table import Table
    from registry.worker.job import current_job

if sys.platform == "win32":  # or the first missing POSIX call would show as "cannot import name"
    raise ImportError("batch-registry does not run on Windows, because its workers need fork. Use it inside WSL.")

__version__ = "3.0.0"

sys.meta_path.append(MovedModules())

__all__ = [
    "Backend",
    "ChangedError",
    "IncompleteError",
    "Jobs",
    "Query",
    "Registry",
    "RegistryError",
    "Status",
    "Table",
    "WorkerState",
    "__version__",
    "command",
    "current_job",
    "grid",
    "groups",
    "rows",
]

# Imported on first use, so that a worker never pays for the driver's modules.
_HOMES = {
    "Backend": "base.backend",
    "ChangedError": "base.errors",
    "IncompleteError": "base.errors",
    "Jobs": "api.jobs",
    "Query": "inputs.stage_query",
    "Registry": "api.registry",
    "RegistryError": "base.errors",
    "Status": "display.status",
    "Table": "values.table",
    "WorkerState": "base.backend",
    "command": "adapters.command",
    "current_job": "worker.job",
    "grid": "inputs.specs",
    "groups": "inputs.specs",
    "rows": "inputs.specs",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'registry' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"registry.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted(__all__)
