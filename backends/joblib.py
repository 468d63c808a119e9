"""Workers as tasks of a joblib backend, which can be an existing Dask or Ray cluster."""

from collections.abc import Sequence

from registry.base.backend import Backend, WorkerState
from registry.base.errors import suggest

from ._joblib_caller import ON_THIS_MACHINE, Callers
from ._joblib_dask import DaskCluster
from ._request import Resources, Variables, check_name, checked_request, normalised
from .local import Local, allot


class Joblib(Backend):
    """Runs each worker as one long task of a joblib backend.

    `backend` is joblib's name for it: by default "loky", or with an `address` "dask" ("ray" for a ray:// one).
    `register` is the "module:function" that makes another package's backend known to joblib.
    """

    def __init__(self, backend: str | None = None, *, address: str | None = None, register: str | None = None) -> None:
        for key, value in (("backend", backend), ("address", address), ("register", register)):
            if not isinstance(value, str | None):
                raise TypeError(f"{key} must be text, not {value!r}")
        if backend:
            self._kind = backend
        elif address:
            self._kind = "ray" if address.startswith("ray:") else "dask"
        else:
            self._kind = "loky"
        known = (*ON_THIS_MACHINE, "dask", "ray")
        if self._kind not in known and not register:
            raise ValueError(
                f"joblib has no backend {self._kind!r}. {suggest(self._kind, known)} "
                "One from another package needs register='module:function'."
            )
        if register and register.count(":") != 1:
            raise ValueError(f"register must be 'module:function', not {register!r}")
        if bool(address) != (self._kind in ("dask", "ray")):
            need = "takes no address" if address else "needs the address of a running cluster"
            raise ValueError(f"The joblib backend {self._kind!r} {need}.")
        self._pool = (
            DaskCluster(address) if address and self._kind == "dask" else Callers(self._kind, address, register)
        )

    def start(
        self,
        command: Sequence[str],
        count: int,
        *,
        name: str,
        resources: Resources,
        environment: Variables | None = None,
    ) -> list[str]:
        return self._pool.start(command, self._allot(command, count, name, resources), name, environment or {})

    def script(self, command: Sequence[str], count: int, *, name: str, resources: Resources) -> str:
        self._allot(command, count, name, resources)
        return f"# As {self._kind} tasks:\n" + super().script(command, count, name=name, resources=resources)

    def poll(self, name: str) -> dict[str, WorkerState]:
        check_name(name)
        return self._pool.poll(name)

    def cancel(self, name: str, ids: Sequence[str] | None = None) -> None:
        check_name(name)
        self._pool.cancel(name, ids)

    def _default_workers(self, resources: Resources) -> int | None:
        if isinstance(self._pool, DaskCluster):
            cpus: int = normalised({key: resources.get(key) for key in ("cpus", "processes")}).get("cpus", 1)
            return self._pool.threads() // cpus or None  # an adaptive cluster may have none yet
        return Local()._default_workers(resources) if self._kind in ON_THIS_MACHINE else None

    def _allot(self, command: Sequence[str], count: int, name: str, resources: Resources) -> list[dict[str, str]]:
        resources = checked_request(command, count, name, resources)
        if resources.get("gpus"):
            raise ValueError(
                "joblib can't reserve gpus. Give each of the cluster's own workers a GPU, which its tasks then see, "
                "or use the local or ssh backend."
            )
        if self._kind in ON_THIS_MACHINE:
            return allot(count, name, resources)
        return [{"BATCHREG_CORES": str(resources.get("cpus", 1))}] * count
