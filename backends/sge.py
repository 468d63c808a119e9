"""Grid Engine, in its Sun, Univa and open forms."""

import os
import re
from collections.abc import Sequence
from xml.etree import ElementTree

from registry.base.backend import WorkerState

from ._commands import user
from ._request import Resources
from ._script import clock, directive_value, in_units, mebibytes, time_in
from ._script_scheduler import ScriptScheduler

_UNSUITABLE = "no suitable queues"
_DELETED = 98  # our script's exit code after qdel, which the accounting does not otherwise tell from a crash
_WAITING = WorkerState("queued", "waits for other jobs to end")


class SGE(ScriptScheduler):
    """Runs workers as Grid Engine array jobs. Each site has its own names for cores, memory and GPUs."""

    _title = "Grid Engine"
    _submit_command = ("qsub", "-terse")
    _directive = "#$"
    _index_variable = "SGE_TASK_ID"
    _cores_variable = "NSLOTS"
    _reserved_flags = frozenset({"-N", "-t", "-sync"})
    _waiting_flags = r"-(?:hold_jid|hold_jid_ad|a)\s+VALUE|-h"
    _array_too_large = r"more than \d+ tasks"
    _queue_full = r"only \d+ jobs are allowed|jobs are allowed per"
    _reply_lost = "failed receiving gdi|timeout|timed out|got read error"

    def __init__(
        self,
        *,
        parallel_environment: str = "smp",
        memory_resource: str = "mem_free",
        gpu_resource: str | None = None,
        max_array_size: int | None = None,
        template: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(max_array_size=max_array_size, template=template)
        self._parallel_environment = _site_name("parallel_environment", parallel_environment)
        self._memory_resource = _site_name("memory_resource", memory_resource)
        self._gpu_resource = None if gpu_resource is None else _site_name("gpu_resource", gpu_resource)
        self._diagnoses: dict[tuple[str, bool], WorkerState | None] = {}

    def poll(self, name: str) -> dict[str, WorkerState]:
        workers = super().poll(name)
        started = {self._job_of(id_) for id_, state in workers.items() if state.state == "running"}
        for id_, state in workers.items():
            job, in_error = self._job_of(id_), state.state == "held" and "E" in state.reason
            if in_error or (state == WorkerState("queued") and job not in started):
                # The listing has no reasons, so each job that needs one is asked about, once.
                if (job, in_error) not in self._diagnoses:
                    self._diagnoses[job, in_error] = self._error_of(job) if in_error else self._obstacle_to(job)
                workers[id_] = self._diagnoses[job, in_error] or state
        return workers

    def _flags(self, name: str, size: int, resources: Resources) -> list[str]:
        # Without -notify, qdel sends a bare SIGKILL.
        flags = [f"-N {name}", "-S /bin/bash", "-V", "-notify", "-j y"]
        cpus = resources.get("cpus", 1)
        if size > 1:
            flags.append(f"-t 1-{size}")
        if walltime := resources.get("walltime"):
            flags.append(f"-l h_rt={clock(walltime)}")
            if warning := min(60, walltime // 10):
                flags.append(f"-l s_rt={clock(walltime - warning)}")
        if "memory" in resources:  # counted for each slot
            flags.append(f"-l {self._memory_resource}={in_units(mebibytes(resources['memory']), cpus)}M")
        if cpus > 1:
            flags.append(f"-pe {self._parallel_environment} {cpus}")
        if resources.get("gpus"):
            if not self._gpu_resource:
                raise ValueError(
                    "Grid Engine has no standard way to ask for gpus. Find your site's name for them with "
                    '`qconf -sc`, and set it under [backends.sge] in batchreg.toml, as in gpu_resource = "gpu".'
                )
            flags.append(f"-l {self._gpu_resource}={resources['gpus']}")
        for key, flag in (("queue", "-q"), ("account", "-A")):
            if key in resources:
                if " " in resources[key]:  # qsub's own error would not say what is wrong
                    raise ValueError(f"Grid Engine allows no space in {key}={resources[key]!r}.")
                flags.append(f"{flag} {directive_value(key, resources[key])}")
        return flags

    def _dependency_flag(self, jobs: Sequence[str]) -> str:
        return f"-hold_jid {','.join(jobs)}"

    def _delay_flag(self, seconds: int) -> str:
        return f"-a {time_in(seconds)}"

    def _environment(self, resources: Resources) -> dict[str, str]:
        environment = super()._environment(resources)
        if "LD_LIBRARY_PATH" in environment:  # -V leaves it out
            environment["BATCHREG_LIBRARY_PATH"] = environment["LD_LIBRARY_PATH"]
        return environment

    def _last_lines(self, command: str) -> list[str]:
        # No exec here: signals go to the whole process group anyway, and a setup line that exits with 99 or 100
        # would have the job rerun for ever, or parked. USR2 announces a kill: by qdel, unless the warning of the wall
        # time, USR1 or XCPU, came first.
        return [
            'export PATH="${SGE_O_PATH:-$PATH}"',
            '[ -z "${BATCHREG_LIBRARY_PATH:-}" ] || export LD_LIBRARY_PATH="$BATCHREG_LIBRARY_PATH"',
            "warned= deleted=",
            "trap : HUP INT TERM; trap warned=1 USR1 XCPU; trap deleted=1 USR2",
            f"{command} && code=0 || code=$?",
            f'[ -z "$deleted" ] || [ -n "$warned" ] || exit {_DELETED}',
            f"case $code in {_DELETED} | 99 | 100) exit 1 ;; *) exit $code ;; esac",
        ]

    def _job_in(self, output: str) -> str | None:
        found = re.findall(r"^(\d+)(?:\.\d+-\d+:\d+)?\s*$", output, re.MULTILINE)
        return found[-1] if found else None

    def _element(self, job: str, index: int) -> str:
        return f"{job}.{index}"

    def _job_of(self, id_: str) -> str:
        return id_.partition(".")[0]

    def _list(self, name: str) -> dict[str, WorkerState]:
        workers = self._select(name)
        if any(state.state == "held" for state in workers.values()):
            # Waiting for other jobs shows as a hold too.
            workers |= dict.fromkeys(self._select(name, "-s", "hj"), _WAITING)
        return workers

    def _select(self, name: str, *options: str) -> dict[str, WorkerState]:
        listing = self._ask("qstat", "-u", user(), "-g", "d", "-xml", *options)
        try:
            root = ElementTree.fromstring(listing[max(0, listing.find("<")) :])
        except ElementTree.ParseError as error:
            raise self._no_answer(f"`qstat -xml` printed no XML ({error})") from None
        if root.tag != "job_info":
            raise self._no_answer(f"`qstat -xml` printed {' '.join(' '.join(root.itertext()).split())[:500]!r}")
        workers = {}
        for row in root.iter("job_list"):
            if row.findtext("JB_name") == name:
                job, task = row.findtext("JB_job_number", ""), row.findtext("tasks")
                workers[f"{job}.{task}" if task else job] = _state(row.findtext("state", ""))
        return workers

    def _history(self, name: str) -> dict[str, WorkerState]:
        workers = {}
        listing = self._ask("qacct", "-o", user(), "-d", "7", "-j", name, timeout=self._patience / 2)
        for record in re.split(r"^=+\s*$", listing, flags=re.MULTILINE):
            fields = {key: " ".join(text.split()) for key, text in re.findall(r"^(\w+) +(.*)$", record, re.MULTILINE)}
            if fields.get("jobname") == name:
                job, task = fields.get("jobnumber", ""), fields.get("taskid", "")
                workers[f"{job}.{task}" if task.isdigit() else job] = WorkerState("gone", _ending(fields))
        return workers

    def _kill(self, ids: Sequence[str]) -> None:
        self._ask("qdel", *ids, harmless="does not exist|already in deletion")

    def _error_of(self, job: str) -> WorkerState | None:
        found = re.search(r"^error reason\s+\d*:?\s*(.+)", self._about("qstat", "-j", job), re.MULTILINE)
        return WorkerState("held", f"Eqw: {found[1].strip()}") if found else None

    def _obstacle_to(self, job: str) -> WorkerState | None:
        answer = self._about("qalter", "-w", "v", job)
        if _UNSUITABLE not in answer:
            return None
        # That was judged for an empty cluster, but one with no measured values, such as mem_free, at all.
        requests = re.search(r"^hard resource_list:(.*)", self._about("qstat", "-j", job), re.MULTILINE)
        if not requests or set(re.findall(r"(\w+)=", requests[1])) <= {"h_rt", "s_rt", "h_vmem"}:
            return WorkerState("held", " ".join(answer.split())[-500:])
        answer = self._about("qalter", "-w", "p", job)
        return WorkerState("queued", " ".join(answer.split())[-500:]) if _UNSUITABLE in answer else None

    def _about(self, *command: str) -> str:
        reply = self._run(*command, timeout=self._patience)
        return reply.out + reply.err


def _site_name(option: str, value: str) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"[\w.*-]+", value)):
        raise ValueError(f"{option} must be a name that your site uses, not {value!r}")
    return value


def _state(letters: str) -> WorkerState:
    if "E" in letters:
        return WorkerState("held", letters)
    if set(letters) & set("rtsSTd"):
        return WorkerState("running", "" if letters in ("r", "t") else letters)
    if "h" in letters:
        return WorkerState("held", f"{letters}: on hold until qrls")
    if "z" in letters:
        return WorkerState("gone", letters)
    return WorkerState("queued") if set(letters) & set("qw") else WorkerState("running", letters)


def _ending(fields: dict[str, str]) -> str:
    failed, status = fields.get("failed", "0"), fields.get("exit_status", "0")
    code, words = failed.partition(" ")[0], f"failed {failed}, exit status {status}"
    if code == "37":  # any hard limit: the category lists those that were asked for
        limit = re.search(r"h_rt=(\d+)", fields.get("category", ""))
        ran = re.match(r"\d+", fields.get("ru_wallclock", ""))
        if limit and ran and int(ran[0]) + 1 >= int(limit[1]):
            return f"walltime: {words}"
        return f"memory: {words}" if "h_vmem" in fields.get("category", "") else words
    if code in ("24", "25"):  # migrated, rescheduled
        return f"preempted: {words}"
    if status == str(_DELETED) or fields.get("deleted_by", "NONE") != "NONE":  # only Univa's has that field
        return "cancelled: deleted with qdel"
    return f"exit status {status}" if code == "0" else words
