"""What PBS and Torque still have in common."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from registry.base.backend import WorkerState

from ._request import Resources
from ._script import clock, directive_value, time_in
from ._script_scheduler import ScriptScheduler

_DELETED = re.compile(r"(?: and terminated(?: by \S+)?|^Subjob terminated)$")  # PBS's words for qdel; Torque has none
_ENDED = "Unknown (Job|Array) Id|Job has finished|Request invalid for state of job"


class PBSFamily(ScriptScheduler):
    _submit_command = ("qsub",)
    _directive = "#PBS"
    _reply_lost = "timed? ?out|End of File|Premature end of message|Communication failure|Connection reset"
    _waiting_flags = r"-W\s*depend=VALUE|-a\s+VALUE|-h"
    _array_flag: ClassVar[str]
    _causes: ClassVar[dict[str, str]]  # by exit status

    @abstractmethod
    def _node_flags(self, resources: Resources) -> list[str]:
        """The request for cores, memory and GPUs."""

    def _flags(self, name: str, size: int, resources: Resources) -> list[str]:
        flags = [f"-N {name}", "-S /bin/bash", "-V", "-j oe", "-m n", *self._node_flags(resources)]
        if size > 1:
            flags.append(f"{self._array_flag} 1-{size}")
        if "walltime" in resources:
            flags.append(f"-l walltime={clock(resources['walltime'])}")
        for key, flag in (("queue", "-q"), ("account", "-A")):
            if key in resources:
                flags.append(f"{flag} {directive_value(key, resources[key])}")
        return flags

    def _dependency_flag(self, jobs: Sequence[str]) -> str:
        return f"-W depend=afterany:{':'.join(jobs)}"

    def _delay_flag(self, seconds: int) -> str:
        return f"-a {time_in(seconds)}"

    def _last_lines(self, command: str) -> list[str]:
        # The job's login shell resets PATH, -V or not.
        return ['export PATH="${PBS_O_PATH:-$PATH}"', *super()._last_lines(command)]

    def _job_in(self, output: str) -> str | None:
        found = re.findall(r"^(\d+(?:\[\])?)(?:\.\S+)?\s*$", output, re.MULTILINE)
        return found[-1] if found else None  # without the server, whose name each command prints differently

    def _element(self, job: str, index: int) -> str:
        return job.replace("[]", f"[{index}]")

    def _job_of(self, id_: str) -> str:
        return re.sub(r"\[\d+\]", "[]", id_)

    def _kill(self, ids: Sequence[str]) -> None:
        self._ask("qdel", *ids, harmless=f"{_ENDED}|nonexistent job id")

    def _describe(self, selected: str, name: str, *options: str) -> dict[str, WorkerState]:
        """The workers of this name among the jobs that qselect printed."""
        jobs = sorted({self._job_of(id_) for id_ in selected.split()})
        listing = self._ask("qstat", "-f", "-t", *options, *jobs, harmless=_ENDED) if jobs else ""
        records = {
            record.split()[0].partition(".")[0]: dict(re.findall(r"^ +(\w+) = (.*)$", record, re.MULTILINE))
            for record in re.split(r"^Job Id:\s*", listing.replace("\n\t", ""), flags=re.MULTILINE)[1:]
        }
        workers = {}
        for id_, fields in records.items():
            suffix = "".join(f"-{index}" for index in re.findall(r"\[(\d+)\]", id_))  # Torque adds it to the name
            if "[]" not in id_ and fields.get("Job_Name") in (name, name + suffix):
                workers[id_] = self._state(fields)
                # OpenPBS shows the tasks of a held array as queued: only the array's own record tells.
                array = self._state(records.get(self._job_of(id_), fields))
                if workers[id_].state == "queued" and array.state == "held":
                    workers[id_] = array
        return workers

    def _state(self, fields: dict[str, str]) -> WorkerState:
        state, comment = fields.get("job_state", ""), fields.get("comment", "")
        if state == "H" and fields.get("Hold_Types") == "s" and "afterany" in fields.get("depend", ""):
            return WorkerState("queued", "waits for other jobs to end")
        if state == "H" or (state == "Q" and "never run" in comment.lower()):
            return WorkerState("held", comment or "on hold until qrls")
        if state in ("Q", "W", "T", "M"):
            return WorkerState("queued", comment)
        if state in ("F", "X", "C"):
            status = fields.get("Exit_status") or fields.get("exit_status", "")
            was_deleted = _DELETED.search(comment)
            parts = [
                self._causes.get(status, "cancelled" if was_deleted else ""),
                status and f"exit status {status}",
                comment,
            ]
            return WorkerState("gone", ": ".join(filter(None, parts)))
        return WorkerState("running", "" if state == "R" else f"state {state}")
