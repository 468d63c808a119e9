"""HTCondor, in a pool whose nodes share a file system."""

import base64
import json
import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

from registry.base.backend import WorkerState

from ._commands import Reply
from ._request import Resources, Variables
from ._scheduler import Scheduler
from ._script import mebibytes

_IDLE, _RUNNING, _REMOVED, _COMPLETED, _HELD = range(1, 6)  # JobStatus
_ATTRIBUTES = (
    "ClusterId,ProcId,JobStatus,HoldReason,HoldReasonCode,HoldReasonSubCode,LastHoldReason,LastHoldReasonCode,"
    "LastHoldReasonSubCode,RemoveReason,LastRejMatchReason,ExitCode,ExitSignal"
)
# HTCondor holds a job that passes a limit, and keeps it for ever. For us that worker has ended, so it is removed.
_LIMITS = {34: "memory", 46: "walltime", 47: "walltime"}  # by HoldReasonCode
_DISK = 104  # the HoldReasonSubCode by which code 34 means the disk
_OVER_A_LIMIT = f"({' || '.join(f'HoldReasonCode == {code}' for code in _LIMITS)}) && HoldReasonSubCode =!= {_DISK}"
_WAITS = re.compile(r"\s*(hold|deferral_time|deferral_window|deferral_prep_time)\s*=", re.IGNORECASE)
_CARRIED = "BATCHREG_CARRIED"  # `getenv` drops values with line breaks, such as the function `module`
# HTCondor sets these to the job's cores, which would give all of them to each of a worker's processes.
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS")
_ENDED = "not found|Couldn't find/remove all jobs|There are no jobs in the queue|already marked for removal"
_RESERVED = {"executable", "arguments", "batch_name", "jobbatchname"}


class HTCondor(Scheduler):
    """Runs workers as the jobs of an HTCondor cluster. `extra` holds lines of a submit description."""

    _title = "HTCondor"
    _submit_command = ("condor_submit", "-terse", "-")
    _array_too_large = "MAX_JOBS_PER_SUBMISSION"
    _queue_full = "MAX_JOBS_(PER_OWNER|SUBMITTED)"
    _reply_lost = r"timed? ?out|Failed to commit job submission into the queue\.\s*\Z"  # a refusal gives its reason

    def _render(self, command: Sequence[str], name: str, resources: Resources, offset: int, size: int) -> str:
        if "queue" in resources:
            raise ValueError(
                "HTCondor has no queues. Choose machines in extra instead, as in "
                """extra=['requirements = OpSysAndVer == "AlmaLinux9"']."""
            )
        cpus = resources.get("cpus", 1)
        settings = {
            "batch_name": name,
            "executable": "/bin/bash",
            "arguments": _arguments(command, offset, cpus),
            "getenv": "true",
            "should_transfer_files": "NO",
            "transfer_executable": "false",
            "notification": "never",
            "want_graceful_removal": "true",
            "periodic_remove": f"JobStatus == {_HELD} && ({_OVER_A_LIMIT})",
            "request_cpus": cpus,
            "request_memory": f"{mebibytes(resources.get('memory', 1 << 30))}MB",  # or some pools give a hard 128 MB
            "request_gpus": resources.get("gpus"),
            "allowed_job_duration": resources.get("walltime"),
            "accounting_group": _account(resources.get("account", "")),
        }
        lines = [f"{key} = {value}" for key, value in settings.items() if value]
        return "\n".join([*lines, *map(_checked_line, resources.get("extra", ())), f"queue {size}\n"])

    def _submit(self, script: str, environment: Variables) -> Reply:
        broken = shlex.join(f"{name}={value}" for name, value in environment.items() if re.search(r"[\r\n]", value))
        return super()._submit(script, {**environment, _CARRIED: base64.b64encode(os.fsencode(broken)).decode()})

    def _without_waits(self, resources: Resources) -> dict[str, Any]:
        return {**resources, "extra": [line for line in resources.get("extra", ()) if not _WAITS.match(line)]}

    def _job_in(self, output: str) -> str | None:
        found = re.search(r"^(\d+)\.\d+ - \d+\.\d+\s*$", output, re.MULTILINE)
        return found[1] if found else None

    def _ids(self, job: str, size: int) -> list[str]:
        return [f"{job}.{index}" for index in range(size)]

    def _job_of(self, id_: str) -> str:
        return id_.partition(".")[0]

    def _list(self, name: str) -> dict[str, WorkerState]:
        return self._not_yet_made(name) | self._workers(name, "condor_q")

    def _not_yet_made(self, name: str) -> dict[str, WorkerState]:
        """Under `max_materialize`, the queue has only a factory for the jobs that are still to come."""
        attributes = ("ClusterId", "JobMaterializeNextProcId", "TotalSubmitProcs")
        listing = self._ask("condor_q", "-factory", "-constraint", f'JobBatchName =?= "{name}"', "-af", *attributes)
        waiting = WorkerState("queued", "max_materialize holds it back")
        factories = re.findall(r"^(\d+) (\d+) (\d+)$", listing, re.MULTILINE)
        return {f"{job}.{index}": waiting for job, made, total in factories for index in range(int(made), int(total))}

    def _history(self, name: str) -> dict[str, WorkerState]:
        # The newest records come first, and a large pool has millions.
        return self._workers(name, "condor_history", "-scanlimit", "50000", timeout=self._patience)

    def _kill(self, ids: Sequence[str]) -> None:
        self._ask("condor_rm", *ids, harmless=_ENDED)

    def _workers(self, name: str, *command: str, timeout: float | None = None) -> dict[str, WorkerState]:
        options = ("-constraint", f'JobBatchName =?= "{name}"', "-json", "-attributes", _ATTRIBUTES)
        listing = self._ask(*command, *options, timeout=timeout)
        try:
            jobs = json.loads(listing.strip() or "[]")
        except ValueError as error:
            raise self._no_answer(f"`{command[0]} -json` printed no JSON ({error})") from None
        return {f"{job['ClusterId']}.{job['ProcId']}": _state(job) for job in jobs}


def _arguments(command: Sequence[str], offset: int, cpus: int) -> str:
    """For bash, in HTCondor's quoting: one word in single quotes, in which each quote is doubled."""
    script = f"declare -xi BATCHREG_INDEX=$(Process)+{offset} BATCHREG_CORES={cpus}; "
    if unset := [name for name in _THREAD_LIMITS if name not in os.environ]:
        script += f"unset {' '.join(unset)}; "
    # Backquotes, since HTCondor takes $(...) for a macro. Bash can't export a function's variable, but env can.
    script += f'eval "set -- `printf %s "${_CARRIED}" | base64 -d`"; unset {_CARRIED}; '
    script += f'exec env "$@" {" ".join(map(_one_line_word, command))}'
    return "\"-c '" + script.replace("'", "''").replace('"', '""') + "'\""


def _one_line_word(word: str) -> str:
    """Bash's $'...', with no line break or quote left in it, and nothing that HTCondor takes for a macro."""
    text = os.fsencode(word).decode("latin-1")
    escaped = re.sub(r"""[^ -~]|['"\\]|\$(?=\$|\w*\()""", lambda found: f"\\x{ord(found[0]):02x}", text)
    return f"$'{escaped}'"


def _account(account: str) -> str:
    if not re.fullmatch(r"[\w.@-]*", account):
        raise ValueError(f"account={account!r} is no name of an HTCondor accounting group, such as 'group_lab.theory'.")
    return account


def _checked_line(line: str) -> str:
    found = re.fullmatch(r"\s*(?:\+|MY\.)?([\w.]+)\s*=.*(?<!\\)", line.rstrip(), re.IGNORECASE)
    if not found:
        raise ValueError(f"For HTCondor, extra holds submit commands such as 'request_disk = 2GB', not {line!r}.")
    if found[1].lower() in _RESERVED:
        raise ValueError(f"extra can't set {found[1]}: the HTCondor backend does that itself. Leave that line out.")
    return line.strip()


def _state(job: dict[str, Any]) -> WorkerState:
    status, removal = job.get("JobStatus"), job.get("RemoveReason") or ""
    if status == _REMOVED and ("condor_rm" in removal or "(by user" in removal):
        return WorkerState("gone", f"cancelled: {removal}")
    if status in (_HELD, _REMOVED):
        hold = job.get("HoldReason") or job.get("LastHoldReason") or ""
        code = job.get("HoldReasonCode") or job.get("LastHoldReasonCode") or 0
        subcode = job.get("HoldReasonSubCode") or job.get("LastHoldReasonSubCode")
        limit = None if subcode == _DISK else _LIMITS.get(code)
        if limit:
            return WorkerState("gone", f"{limit}: {hold}")
        return WorkerState("held", hold) if status == _HELD else WorkerState("gone", removal)
    if status == _COMPLETED:
        signal = job.get("ExitSignal")
        return WorkerState("gone", f"killed by signal {signal}" if signal else f"exit code {job.get('ExitCode')}")
    if status == _IDLE:
        return WorkerState("queued", (job.get("LastRejMatchReason") or "").strip())
    return WorkerState("running", "" if status == _RUNNING else f"JobStatus {status}")
