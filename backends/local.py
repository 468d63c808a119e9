"""Workers as detached processes on this machine."""

import os
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence

from registry.base.backend import Backend, Started, WorkerState
from registry.base.errors import RegistryError
from registry.base.process import host, usable_cores
from registry.base.units import show_count

from . import _roster
from ._request import Resources, Variables, checked_request, normalised


class Local(Backend):
    """Runs workers on this machine. They outlive the driver, and any later process of this user can find them."""

    _is_local = True

    def __init__(self) -> None:
        """There are no options; saying so makes a stray one an error."""

    def start(
        self,
        command: Sequence[str],
        count: int,
        *,
        name: str,
        resources: Resources,
        environment: Variables | None = None,
    ) -> Started:
        allotments = allot(count, name, checked_request(command, count, name, resources))
        return self._launch(command, dict(enumerate(allotments)), name, environment or {})

    def script(self, command: Sequence[str], count: int, *, name: str, resources: Resources) -> str:
        allot(count, name, checked_request(command, count, name, resources))
        return super().script(command, count, name=name, resources=resources)

    def poll(self, name: str) -> dict[str, WorkerState]:
        return {
            entry.id: WorkerState("running") if entry.is_alive() else WorkerState("gone", entry.ending())
            for entry in _roster.entries(name)
        }

    def cancel(self, name: str, ids: Sequence[str] | None = None) -> None:
        for entry in _roster.entries(name):
            if ids is None or entry.id in ids:
                entry.terminate()

    def _default_workers(self, resources: Resources) -> int:
        wanted = normalised({key: resources.get(key) for key in ("cpus", "gpus", "processes")})
        workers: int = usable_cores() // wanted.get("cpus", 1)
        if wanted.get("gpus"):
            workers = min(workers, len(devices()) // wanted["gpus"])
        return max(1, workers)

    def _launch(
        self, command: Sequence[str], allotments: Mapping[int, Variables], name: str, added: Variables, **notes: str
    ) -> Started:
        _roster.tidy()
        ids = Started()
        for index, allotment in allotments.items():
            environment = {**os.environ, **added, **allotment, "BATCHREG_INDEX": str(index)}
            try:
                ids.append(_roster.launch(name, command, environment, index=index, **allotment, **notes).id)
            except OSError as error:
                ids.refusal = f"{host()} could not start {command[0]}: {error}"
                if not ids:
                    raise RegistryError(ids.refusal) from None
                break
        return ids


def allot(count: int, name: str, resources: Resources) -> list[dict[str, str]]:
    """The variables that give each new worker its part of the machine, beside the live ones of that name."""
    live = [entry.notes for entry in _roster.entries(name) if entry.is_alive()]
    cores = {"BATCHREG_CORES": str(resources.get("cpus") or max(1, usable_cores() // (count + len(live))))}
    gpus = resources.get("gpus")
    if not gpus:
        return [cores] * count
    found = devices()
    if count * gpus > len(found):
        raise ValueError(
            f"{show_count(count, 'worker')} with gpus={gpus} need {show_count(count * gpus, 'GPU')}, and {host()} has "
            f"{len(found)} (going by CUDA_VISIBLE_DEVICES, or else nvidia-smi). Ask for fewer workers or GPUs."
        )
    # A replacement gets the devices of the worker that it replaces.
    users = Counter(device for allotment in live for device in allotment.get("CUDA_VISIBLE_DEVICES", "").split(","))
    found.sort(key=lambda device: users[device])
    return [{**cores, "CUDA_VISIBLE_DEVICES": ",".join(found[i * gpus : (i + 1) * gpus])} for i in range(count)]


def devices() -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return [device.strip() for device in visible.split(",") if device.strip() not in ("", "-1", "NoDevFiles")]
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]
