"""joblib's tasks end with their caller, so each launch has a detached process, its keeper, to be that caller."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from registry.base.backend import WorkerState
from registry.base.errors import RegistryError

from . import _roster
from ._environment import portable
from ._joblib_task import RUNNING, Task, state_of

ON_THIS_MACHINE = ("loky", "multiprocessing", "threading")


@dataclass(frozen=True)
class FileBoard:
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
class Keepers:
    kind: str
    address: str | None
    register: str | None

    def start(self, command: Sequence[str], shares: Sequence[Mapping[str, str]], name: str) -> list[str]:
        _roster.tidy()
        launch = os.urandom(4).hex()
        request = {**vars(self), "name": name, "launch": launch, "command": list(command)}
        request |= {"count": len(shares), "share": shares[0]}
        # Imported by name rather than run with -m, so that the pool's processes can unpickle the board.
        keeper = [sys.executable, "-P", "-c", f"from {__name__} import main; main()", json.dumps(request)]
        try:
            return _ids(_roster.launch(name, keeper, os.environ, launch=launch, count=len(shares)))
        except OSError as error:
            raise RegistryError(f"The process that calls joblib could not be started: {error}") from None

    def poll(self, name: str) -> dict[str, WorkerState]:
        board, workers = _board(name), {}
        unheard = "" if self.kind in ON_THIS_MACHINE else RUNNING
        for keeper in _keepers(name):
            dropped = "" if keeper.is_alive() else board.news(keeper.notes["launch"]) or f"joblib: {keeper.ending()}"
            for id_ in _ids(keeper):
                workers[id_] = state_of(board.news(id_) or unheard, cancelled=board.is_cancelled(id_), dropped=dropped)
        return workers

    def cancel(self, name: str, ids: Sequence[str] | None) -> None:
        board = _board(name)
        for keeper in _keepers(name):
            for id_ in _ids(keeper):
                if ids is None or id_ in ids:
                    board.cancel(id_)
            # A task that has reported stops its own worker, and the keeper then ends by itself.
            if self.kind not in ON_THIS_MACHINE and all(
                board.is_cancelled(id_) and board.news(id_) != RUNNING for id_ in _ids(keeper)
            ):
                keeper.terminate()


def _board(name: str) -> FileBoard:
    return FileBoard(os.path.join(_roster.folder(), name))


def _keepers(name: str) -> Iterator[_roster.Entry]:
    return (entry for entry in _roster.entries(name) if "count" in entry.notes)


def _ids(keeper: _roster.Entry) -> list[str]:
    return [f"{keeper.notes['launch']}-{index}" for index in range(keeper.notes["count"])]


def main() -> None:
    request = json.loads(sys.argv[1])
    board = _board(request["name"])
    try:
        _keep(request, board)
    except Exception as error:
        board.report(request["launch"], f"joblib failed: {type(error).__name__}: {error}")


def _keep(request: dict[str, Any], board: FileBoard) -> None:
    import joblib

    if request["kind"] == "ray":
        import_module("ray").init(address=request["address"])
        import_module("ray.util.joblib").register_ray()
    if request["register"]:
        module, function = request["register"].split(":")
        getattr(import_module(module), function)()
    environment = {**portable(), **request["share"]}
    tasks = [
        Task(f"{request['launch']}-{index}", board, request["command"], {**environment, "BATCHREG_INDEX": str(index)})
        for index in range(request["count"])
    ]
    with joblib.parallel_config(backend=request["kind"]):
        slots = len(tasks) if request["kind"] in ON_THIS_MACHINE else min(len(tasks), joblib.effective_n_jobs(-1))
        # With one slot, joblib would run the task right here, not on the cluster.
        parallel = joblib.Parallel(n_jobs=max(2, slots), batch_size=1, pre_dispatch="all")
        parallel(joblib.delayed(Task.run)(task) for task in tasks)
