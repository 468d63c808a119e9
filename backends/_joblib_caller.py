"""joblib's tasks end with their caller, so each launch has a detached process to be that caller."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from registry.base.backend import WorkerState
from registry.base.errors import RegistryError

from . import _roster
from ._environment import portable
from ._joblib_task import RUNNING, WorkerTask, state_of
from ._request import Variables

ON_THIS_MACHINE = ("loky", "multiprocessing", "threading")


@dataclass(frozen=True)
class FileMailbox:
    """Tasks on other machines can't reach it. Their workers learn of a cancel from the registry instead."""

    prefix: str

    def report(self, id_: str, news: str) -> None:
        path = f"{self.prefix}.{id_}.news"
        with contextlib.suppress(OSError):
            with open(f"{path}~", "w") as file:
                file.write(news)
            os.replace(f"{path}~", path)

    def news(self, id_: str) -> str:
        with contextlib.suppress(FileNotFoundError), open(f"{self.prefix}.{id_}.news") as file:
            return file.read()
        return ""

    def cancel(self, id_: str) -> None:
        open(f"{self.prefix}.{id_}.cancel", "w").close()

    def is_cancelled(self, id_: str) -> bool:
        return os.path.exists(f"{self.prefix}.{id_}.cancel")


@dataclass(frozen=True)
class Callers:
    kind: str
    address: str | None
    register: str | None

    def start(self, command: Sequence[str], allotments: Sequence[Variables], name: str, added: Variables) -> list[str]:
        _roster.tidy()
        launch = os.urandom(4).hex()
        request = {**vars(self), "name": name, "launch": launch, "command": list(command)}
        request |= {"count": len(allotments), "allotment": allotments[0]}
        # Imported by name rather than run with -m, so that the pool's processes can unpickle the mailbox.
        caller = [sys.executable, "-P", "-c", f"from {__name__} import main; main()", json.dumps(request)]
        try:
            return _ids(_roster.launch(name, caller, {**os.environ, **added}, launch=launch, count=len(allotments)))
        except OSError as error:
            raise RegistryError(f"The process that calls joblib could not be started: {error}") from None

    def poll(self, name: str) -> dict[str, WorkerState]:
        mailbox, workers = _mailbox(name), {}
        unheard = "" if self.kind in ON_THIS_MACHINE else RUNNING
        for caller in _callers(name):
            dropped = ""
            if not caller.is_alive():
                dropped = mailbox.news(caller.notes["launch"]) or f"joblib: {caller.ending()}"
            for id_ in _ids(caller):
                workers[id_] = state_of(
                    mailbox.news(id_) or unheard, cancelled=mailbox.is_cancelled(id_), dropped=dropped
                )
        return workers

    def cancel(self, name: str, ids: Sequence[str] | None) -> None:
        mailbox = _mailbox(name)
        for caller in _callers(name):
            for id_ in _ids(caller):
                if ids is None or id_ in ids:
                    mailbox.cancel(id_)
            # A task that has reported stops its own worker, and the caller then ends by itself.
            if self.kind not in ON_THIS_MACHINE and all(
                mailbox.is_cancelled(id_) and mailbox.news(id_) != RUNNING for id_ in _ids(caller)
            ):
                caller.terminate()


def _mailbox(name: str) -> FileMailbox:
    return FileMailbox(os.path.join(_roster.folder(), name))


def _callers(name: str) -> Iterator[_roster.RosterEntry]:
    return (entry for entry in _roster.entries(name) if "count" in entry.notes)


def _ids(caller: _roster.RosterEntry) -> list[str]:
    return [f"{caller.notes['launch']}-{index}" for index in range(caller.notes["count"])]


def main() -> None:
    request = json.loads(sys.argv[1])
    mailbox = _mailbox(request["name"])
    try:
        _call_joblib(request, mailbox)
    except Exception as error:
        mailbox.report(request["launch"], f"joblib failed: {type(error).__name__}: {error}")


def _call_joblib(request: dict[str, Any], mailbox: FileMailbox) -> None:
    import joblib

    if request["kind"] == "ray":
        import_module("ray").init(address=request["address"])
        import_module("ray.util.joblib").register_ray()
    if request["register"]:
        module, function = request["register"].split(":")
        getattr(import_module(module), function)()
    environment = {**portable(), **request["allotment"]}
    tasks = [
        WorkerTask(
            f"{request['launch']}-{index}", mailbox, request["command"], {**environment, "BATCHREG_INDEX": str(index)}
        )
        for index in range(request["count"])
    ]
    with joblib.parallel_config(backend=request["kind"]):
        slots = len(tasks) if request["kind"] in ON_THIS_MACHINE else joblib.effective_n_jobs(-1)
        if request["kind"] == "ray" and slots < 2:  # Ray refuses joblib more processes than it has CPUs
            ray = import_module("ray")
            ray.get([ray.remote(WorkerTask.run).remote(task) for task in tasks])
            return
        # With one slot, joblib would run the task right here, not on the cluster.
        parallel = joblib.Parallel(n_jobs=max(2, min(len(tasks), slots)), batch_size=1, pre_dispatch="all")
        parallel(joblib.delayed(WorkerTask.run)(task) for task in tasks)
