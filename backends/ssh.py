"""Workers on a list of hosts, reached with the ssh command."""

import json
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from registry.base.backend import Backend, Started, WorkerState
from registry.base.errors import RegistryError, UncertainStart
from registry.base.threads import map_in_threads

from ._commands import run
from ._environment import portable
from ._request import Resources, Variables, check_name, checked_request, normalised
from ._ssh_agent import MARK

_DEFAULT_OPTIONS = ("-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=15")
_CONNECTIONS = 8  # a jump host's sshd starts to drop them at 10


class SSH(Backend):
    """Runs workers on hosts that see the registry, and this Python at the same path.

    `options` are more arguments for ssh, such as ["-F", "cluster.conf"].
    """

    _timeout = 60.0

    def __init__(self, hosts: Sequence[str], *, options: Sequence[str] = ()) -> None:
        for key, words in (("hosts", hosts), ("options", options)):
            if not (isinstance(words, list | tuple) and all(isinstance(word, str) for word in words)):
                raise TypeError(f"{key} must be a list of text, not {words!r}")
        if not hosts or any(host.startswith("-") or host.split() != [host] for host in hosts):
            raise ValueError(f"hosts must name at least one host, as in ['node1', 'me@node2'], not {hosts!r}")
        self._hosts, self._options = list(dict.fromkeys(hosts)), list(options)

    def start(
        self,
        command: Sequence[str],
        count: int,
        *,
        name: str,
        resources: Resources,
        environment: Variables | None = None,
    ) -> Started:
        resources = checked_request(command, count, name, resources)
        launch = os.urandom(6).hex()
        request = {"verb": "start", "name": name, "launch": launch, "command": list(command), "resources": resources}
        request["environment"] = {**portable(), **(environment or {})}
        places = _place(count, self._survey(name, resources), resources)
        answers, failures = self._call({host: {**request, "indices": indices} for host, indices in places.items()})
        if failures:  # the connection may have broken after the workers started
            answers |= self._call({host: {"verb": "look", "name": name} for host in failures})[0]
        started = {
            worker["index"]: f"{host}:{id_}"
            for host, answer in answers.items()
            for id_, worker in answer["workers"].items()
            if worker["launch"] == launch
        }
        ids = Started(started[index] for index in sorted(started))
        if len(started) < count:
            refusals = [f"{host}: {answer['refusal']}" for host, answer in answers.items() if answer["refusal"]]
            ids.refusal = "; ".join([*failures.values(), *refusals])
            if failures.keys() - answers.keys() or sorted(started) != list(range(len(started))):
                raise UncertainStart(f"Some of the workers may not have started: {ids.refusal}")
            if not started:
                raise RegistryError(f"No worker started: {ids.refusal}")
        return ids

    def script(self, command: Sequence[str], count: int, *, name: str, resources: Resources) -> str:
        checked_request(command, count, name, resources)
        return f"# On {', '.join(self._hosts)}:\n" + super().script(command, count, name=name, resources=resources)

    def poll(self, name: str) -> dict[str, WorkerState]:
        # The workers of a silent host are left out, so their heartbeats decide: it may be off for good.
        check_name(name)
        return {
            f"{host}:{id_}": WorkerState(*worker["state"])
            for host, answer in self._survey(name, {}).items()
            for id_, worker in answer["workers"].items()
        }

    def cancel(self, name: str, ids: Sequence[str] | None = None) -> None:
        check_name(name)
        requests = {}
        for host in self._hosts:
            own = [id_.rpartition(":")[2] for id_ in ids or () if id_.rpartition(":")[0] == host]
            if own or ids is None:
                requests[host] = {"verb": "cancel", "name": name, "ids": own or None}
        if failures := self._call(requests)[1]:
            raise RegistryError(f"Workers may still be running on these hosts: {'; '.join(failures.values())}")

    def _default_workers(self, resources: Resources) -> int:
        wanted = normalised({key: resources.get(key) for key in ("cpus", "gpus", "processes")})
        return max(1, sum(answer["room"] for answer in self._survey("none", wanted).values()))

    def _survey(self, name: str, resources: Resources) -> dict[str, Any]:
        request = {"verb": "look", "name": name, "resources": resources}
        answers, failures = self._call(dict.fromkeys(self._hosts, request))
        if not answers:
            raise RegistryError(
                f"No host answered: {'; '.join(failures.values())}. Each must let ssh in without a prompt, "
                f"and have batch-registry in {sys.executable}."
            )
        return answers

    def _call(self, requests: Mapping[str, Mapping[str, Any]]) -> tuple[dict[str, Any], dict[str, str]]:
        """The answers, and for each host that gave none, why."""
        paths = [f"{key}={os.environ[key]}" for key in ("PYTHONPATH", "LD_LIBRARY_PATH") if key in os.environ]
        agent = shlex.join(["env", *paths, sys.executable, "-P", "-m", f"{__package__}._ssh_agent"])
        answers, failures = {}, {}

        def call(host: str) -> None:
            # ssh keeps the first value that it gets for an option. Secrets go by stdin, which `ps` doesn't show.
            command = ["ssh", *self._options, *_DEFAULT_OPTIONS, host, agent]
            request = json.dumps({**requests[host], "host": host})
            reply = run(command, environment=os.environ, timeout=self._timeout, stdin=request)
            try:
                answers[host] = json.loads(reply.out.partition(MARK)[2].partition("\n")[0])
            except ValueError:
                failures[host] = f"{host}: {reply}"

        map_in_threads(call, requests, _CONNECTIONS)
        return {host: answers[host] for host in requests if host in answers}, failures


def _place(count: int, hosts: Mapping[str, Any], resources: Resources) -> dict[str, list[int]]:
    """Give each worker to the host that it leaves least full."""
    room = {host: answer["room"] for host, answer in hosts.items() if answer["room"]}
    if gpus := resources.get("gpus"):
        most = sum(answer["gpus"] // gpus for answer in hosts.values())
        if count > most:
            raise ValueError(
                f"The hosts that answered ({', '.join(hosts)}) have GPUs for {most} workers with gpus={gpus}, "
                f"not for {count}. Ask for fewer workers or GPUs."
            )
    load = {host: sum(worker["state"][0] != "gone" for worker in hosts[host]["workers"].values()) for host in room}
    places: dict[str, list[int]] = {}
    for index in range(count):
        host = min(room, key=lambda host: (load[host] + 1) / room[host])
        load[host] += 1
        places.setdefault(host, []).append(index)
        if resources.get("gpus") and len(places[host]) == hosts[host]["gpus"] // resources["gpus"]:
            del room[host]
    return places
