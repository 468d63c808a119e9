"""The schedulers that take a shell script with directives at its top, and can make one job wait for others."""

import math
import os
import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from registry.base.errors import QuotaReached, RegistryError

from . import _script
from ._environment import keeping_ours
from ._request import Resources, Variables, check_name, checked_request
from ._scheduler import Scheduler

_VALUE = r"""(?:"[^"]*"|'[^']*'|\S)+"""


class ScriptScheduler(Scheduler):
    _directive: ClassVar[str]
    _index_variable: ClassVar[str]
    _cores_variable: ClassVar[str]
    _first_index: ClassVar[int] = 1
    _reserved_flags: ClassVar[frozenset[str]]  # those that would hide the jobs from `poll`, or block `start`
    _output_flags: ClassVar[frozenset[str]] = frozenset({"-o"})
    _quota_reached: ClassVar[str] = ""  # if a refusal that says `_queue_full` may also mean something else
    _waiting_flags: ClassVar[str]  # a pattern for those that make a job wait, with their values
    _no_output: ClassVar[str] = "-o /dev/null"

    def __init__(self, *, max_array_size: int | None = None, template: str | os.PathLike[str] | None = None) -> None:
        super().__init__(max_array_size=max_array_size)
        self._template = _script.DEFAULT_TEMPLATE if template is None else _script.load_template(template)
        if template is not None:
            # The log keeps the text, so that later processes don't need the file.
            self._arguments[1]["template"] = self._template

    @abstractmethod
    def _flags(self, name: str, size: int, resources: Resources) -> list[str]:
        """The directives for an array of `size` workers, or for a plain job when that is 1."""

    @abstractmethod
    def _dependency_flag(self, jobs: Sequence[str]) -> str:
        """The directive that keeps a job queued until these jobs and whole arrays have ended."""

    @abstractmethod
    def _delay_flag(self, seconds: int) -> str:
        """The directive that keeps a job queued for so long."""

    @abstractmethod
    def _element(self, job: str, index: int) -> str:
        """The id of one task of an array."""

    def _last_lines(self, command: str) -> list[str]:
        # With exec, the scheduler's signals reach the worker instead of killing a shell.
        return [f"exec {command}"]

    def _worker_lines(self, command: str, resources: Resources) -> list[str]:
        return self._last_lines(command)

    def start_after(
        self,
        command: Sequence[str],
        *,
        after: Sequence[str],
        name: str,
        resources: Resources,
        environment: Variables | None = None,
        delay: float = 0.0,
    ) -> str | None:
        resources = checked_request(command, 1, name, resources)
        variables = {**keeping_ours(self._environment(resources)), **(environment or {})}
        earlier, awaited = self._jobs_now(name), self._live_jobs(after)
        while True:
            flags = self._flags(name, 1, resources)
            if awaited:
                flags.append(self._dependency_flag(sorted(awaited)))
            if delay > 0:
                flags.append(self._delay_flag(math.ceil(delay)))
            script = self._fill(name, resources, flags, self._last_lines(_script.shell_words(command)))
            reply = self._submit(script, variables)
            if job := self._accepted(reply, name, earlier):
                self._expect(name, [job])
                return job
            if reply.says(self._quota_reached or self._queue_full):
                raise QuotaReached(f"{self._title} takes no more jobs of yours: {reply}")
            # Most schedulers refuse to wait for a job that has just ended.
            remaining = awaited & self._live_jobs(after)
            if remaining == awaited:
                raise RegistryError(f"{self._title} did not take the job that was to follow the workers: {reply}")
            awaited = remaining

    def _without_waits(self, resources: Resources) -> dict[str, Any]:
        waits = re.compile(rf"(?<!\S)(?:{self._waiting_flags})(?!\S)".replace("VALUE", _VALUE))
        lines = (waits.sub("", line).strip() for line in _script.extra_lines(resources.get("extra", ())))
        return {**resources, "extra": list(filter(None, lines))} if "extra" in resources else dict(resources)

    def _ids(self, job: str, size: int) -> list[str]:
        return [job] if size == 1 else [self._element(job, self._first_index + i) for i in range(size)]

    def _live_jobs(self, names: Sequence[str]) -> set[str]:
        if isinstance(names, str):
            raise TypeError(f"after must be a list of names, not {names!r}")
        for name in names:
            check_name(name)
        return {self._job_of(id_) for name in names for id_, state in self._list(name).items() if state.state != "gone"}

    def _render(self, command: Sequence[str], name: str, resources: Resources, offset: int, size: int) -> str:
        index = offset if size == 1 else f"$(({self._index_variable} + {offset} - {self._first_index}))"
        cores = resources.get("cpus") or f"${{{self._cores_variable}:-1}}"
        body = [
            f"export BATCHREG_INDEX={index} BATCHREG_CORES={cores}",
            *self._worker_lines(_script.shell_words(command), resources),
        ]
        return self._fill(name, resources, self._flags(name, size, resources), body)

    def _fill(self, name: str, resources: Resources, flags: list[str], body: list[str]) -> str:
        extra = resources.get("extra", [])
        given = _script.flags_in(extra)
        if reserved := given & self._reserved_flags:
            raise ValueError(
                f"extra can't hold {min(reserved)}: the {self._title} backend names, numbers and finds its own jobs. "
                "Leave that flag out."
            )
        if not given & self._output_flags:
            flags = [*flags, self._no_output]  # the command keeps its own log
        directives = [f"{self._directive} {flag}" for flag in flags + _script.extra_lines(extra)]
        values = {"name": name, "directives": "\n".join(directives), "command": "\n".join(body)}
        return _script.fill(self._template, values)
