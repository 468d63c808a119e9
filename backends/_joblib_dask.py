"""Dask holds on to tasks by itself, so it needs no detached caller, and any machine can poll and cancel."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from registry.base.backend import WorkerState
from registry.base.errors import RegistryError, UncertainStart

from ._environment import portable
from ._joblib_task import WorkerTask, state_of
from ._request import Variables

_DROPPED = "Dask dropped the task. Its workers may have died, or may lack batch-registry: see their logs"


@dataclass(frozen=True)
class DaskMailbox:
    """Notes in the Dask scheduler's memory. Losing touch with it is no reason to stop a worker."""

    name: str

    def key(self, *parts: str) -> list[str]:
        return ["batchreg", self.name, *parts]

    def report(self, id_: str, news: str) -> None:
        from distributed import get_client

        with contextlib.suppress(OSError, ValueError, RuntimeError):
            get_client().set_metadata(self.key("news", id_), news)

    def is_cancelled(self, id_: str) -> bool:
        from distributed import get_client

        with contextlib.suppress(OSError, ValueError, RuntimeError):
            return bool(get_client().get_metadata(self.key("cancel", id_), False))
        return False


@dataclass(frozen=True)
class DaskCluster:
    address: str
    timeout = 30.0

    def start(self, command: Sequence[str], allotments: Sequence[Variables], name: str, added: Variables) -> list[str]:
        mailbox, launch, environment = DaskMailbox(name), os.urandom(4).hex(), {**portable(), **added}
        ids = [f"{launch}-{index}" for index in range(len(allotments))]
        tasks = [
            WorkerTask(id_, mailbox, list(command), {**environment, **allotment, "BATCHREG_INDEX": str(index)})
            for index, (id_, allotment) in enumerate(zip(ids, allotments, strict=True))
        ]
        with self._connect() as client:
            from distributed import fire_and_forget

            self._call(client, client.set_metadata, mailbox.key("launches", launch), ids)
            futures = client.map(WorkerTask.run, tasks, key=[f"{name}-{id_}" for id_ in ids], pure=False)
            fire_and_forget(futures)
            # Both calls only queue a message. Once the scheduler has the tasks, closing the client is safe.
            deadline = time.monotonic() + self.timeout
            try:
                while not self._look(client, name)[1].keys() >= {future.key for future in futures}:
                    if failed := [future for future in futures if future.status == "error"]:
                        raise RegistryError(f"Dask at {self.address} refused the tasks: {failed[0].exception()!r}")
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    time.sleep(0.05)
            except OSError:
                raise UncertainStart(f"Dask at {self.address} did not confirm the tasks. They may yet run.") from None
        return ids

    def poll(self, name: str) -> dict[str, WorkerState]:
        with self._connect() as client:
            notes, tasks = self._look(client, name)
        return {
            id_: state_of(
                notes.get("news", {}).get(id_, ""),
                cancelled=id_ in notes.get("cancel", {}),
                dropped=_DROPPED if tasks.get(f"{name}-{id_}", "erred") in ("erred", "memory") else "",
            )
            for ids in notes.get("launches", {}).values()
            for id_ in ids
        }

    def cancel(self, name: str, ids: Sequence[str] | None) -> None:
        live = [id_ for id_, state in self.poll(name).items() if state.state != "gone" and (ids is None or id_ in ids)]
        with self._connect() as client:
            for id_ in live:
                self._call(client, client.set_metadata, DaskMailbox(name).key("cancel", id_), True)

    def threads(self) -> int:
        with self._connect() as client:
            return sum(self._call(client, client.nthreads).values())

    def _look(self, client: Any, name: str) -> tuple[dict[str, Any], dict[str, str]]:
        key = DaskMailbox(name).key()

        def look(dask_scheduler: Any) -> Any:
            tasks = {k: task.state for k, task in dask_scheduler.tasks.items() if str(k).startswith(f"{name}-")}
            return dask_scheduler.get_metadata(key, {}), tasks

        notes, tasks = self._call(client, client.run_on_scheduler, look)
        return notes, tasks

    def _call(self, client: Any, method: Any, *args: Any) -> Any:
        async def call() -> Any:  # on the client's own loop, its methods return awaitables
            return await method(*args)

        return client.sync(call, callback_timeout=self.timeout)

    @contextlib.contextmanager
    def _connect(self) -> Iterator[Any]:
        try:
            from distributed import Client
        except ImportError:
            raise RegistryError("A Dask cluster needs `pip install 'batch-registry[dask]'`.") from None
        try:
            with Client(self.address, timeout=self.timeout / 3, set_as_default=False, name="batchreg") as client:
                yield client
        except OSError as error:
            raise RegistryError(
                f"Dask at {self.address} gave no answer ({error or 'timed out'}). Check that its scheduler is running."
            ) from None
