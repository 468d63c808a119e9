"""IBM Spectrum LSF."""

import functools
import os
import re
from collections.abc import Sequence

from registry.base.backend import WorkerState
from registry.base.errors import RegistryError

from ._commands import user
from ._request import Resources
from ._script import directive_value, in_units, mebibytes, time_in
from ._script_scheduler import ScriptScheduler

_FORMAT = "jobid jobindex stat job_name exit_code exit_reason pend_reason delimiter='|'"
_NO_JOBS = r"No (unfinished |matching )?job found|is not found"
_CAUSES = {
    "memory": "TERM_MEMLIMIT|TERM_SWAP|memory usage limit",
    "walltime": "TERM_RUNLIMIT|run time limit",
    "preempted": "preempt|TERM_HOST|TERM_ZOMBIE|TERM_REQUEUE",
    "cancelled": "TERM_(FORCE_)?(OWNER|ADMIN)|TERM_BUCKET_KILL|killed by (the )?(owner|root|an? admin|LSF admin)",
}


class LSF(ScriptScheduler):
    """Runs workers as LSF job arrays."""

    _title = "LSF"
    _submit_command = ("bsub",)
    _directive = "#BSUB"
    _index_variable = "LSB_JOBINDEX"
    _cores_variable = "LSB_DJOB_NUMPROC"
    _reserved_flags = frozenset({"-J", "-K", "-I", "-Is", "-Ip"})
    _waiting_flags = r"-[wb]\s+VALUE|-H|-ti"
    _output_flags = frozenset({"-o", "-oo"})
    _array_too_large = "array index too large"
    _queue_full = "Pending job threshold reached"
    _reply_lost = "timed? ?out|Failed in an LSF library call|not responding"

    def _flags(self, name: str, size: int, resources: Resources) -> list[str]:
        flags = [f'-J "{name}[1-{size}]"' if size > 1 else f"-J {name}"]
        if "walltime" in resources:  # LSF itself warns with SIGUSR2, well before it kills
            minutes = in_units(resources["walltime"], 60)
            flags.append(f"-W {minutes // 60}:{minutes % 60:02}")
        needs, cpus = "span[hosts=1]", resources.get("cpus", 1)
        if memory := resources.get("memory"):
            flags.append(f"-M {_in_site_unit(memory)}")
            reserved = in_units(memory, cpus) if cpus > 1 and self._reserves_per_slot else memory
            needs += f" rusage[mem={_in_site_unit(reserved)}]"
        flags += [f"-n {cpus}", f'-R "{needs}"']
        if resources.get("gpus"):
            flags.append(f'-gpu "num={resources["gpus"]}"')
        for key, flag in (("queue", "-q"), ("account", "-P")):
            if key in resources:
                flags.append(f"{flag} {directive_value(key, resources[key])}")
        return flags

    @functools.cached_property
    def _reserves_per_slot(self) -> bool:
        """The setting belongs in lsb.params, which bparams shows. Some sites put it in lsf.conf."""
        try:
            parameters = self._ask("bparams", "-a", timeout=self._patience)
        except RegistryError:
            parameters = ""
        key = "RESOURCE_RESERVE_PER_(?:TASK|SLOT)"
        return any(value.upper().startswith("Y") for value in _values(key, f"{parameters}\n{_site_config()}"))

    def _dependency_flag(self, jobs: Sequence[str]) -> str:
        conditions = " && ".join(f"ended({job})" for job in jobs)
        return f'-w "{conditions}"'

    def _delay_flag(self, seconds: int) -> str:
        return f"-b {time_in(seconds + 59, '%m:%d:%H:%M')}"  # rounded up to the minute

    def _environment(self, resources: Resources) -> dict[str, str]:
        # LSF's clients retry for ever unless told otherwise, and BSUB_QUIET would hide the job's id.
        environment = {**super()._environment(resources), "LSB_NTRIES": "1"}
        environment.pop("BSUB_QUIET", None)
        return environment

    def _job_in(self, output: str) -> str | None:
        found = re.search(r"Job <(\d+)> is submitted", output)
        return found[1] if found else None

    def _element(self, job: str, index: int) -> str:
        return f"{job}[{index}]"

    def _job_of(self, id_: str) -> str:
        return id_.partition("[")[0]

    def _list(self, name: str) -> dict[str, WorkerState]:
        reply = self._run("bjobs", "-a", "-noheader", "-u", user(), "-J", name, "-o", _FORMAT)
        rows = [line.split("|", 6) for line in reply.out.splitlines() if line.count("|") >= 6]
        # The exit code says little: 255 is both "no jobs" and "down", and silence with 0 has hidden live jobs.
        if not (reply.only_says(_NO_JOBS) and (rows or reply.says(_NO_JOBS))):
            raise self._no_answer(reply)
        workers = {}
        for row in rows:
            job, index, state, job_name, *details = ("" if field.strip() == "-" else field.strip() for field in row)
            if job_name.partition("[")[0] == name:
                workers[job if index in ("", "0") else f"{job}[{index}]"] = _state(state, *details)
        return workers

    def _kill(self, ids: Sequence[str]) -> None:
        self._ask("bkill", *ids, harmless="already finished|No matching job found|being terminated")


def _state(state: str, exit_code: str, exit_reason: str, pend_reason: str) -> WorkerState:
    if state == "PSUSP":
        return WorkerState("held", pend_reason or state)
    if state in ("PEND", "WAIT", "PROV"):
        return WorkerState("held" if "cannot be satisfied" in pend_reason else "queued", pend_reason)
    if state in ("DONE", "EXIT", "PDONE", "PERR"):
        causes = [cause for cause, pattern in _CAUSES.items() if re.search(pattern, exit_reason, re.IGNORECASE)]
        return WorkerState("gone", ": ".join(filter(None, [*causes[:1], f"{state} {exit_code}".strip(), exit_reason])))
    return WorkerState("running", "" if state == "RUN" else state)  # UNKWN and ZOMBI may still write


def _in_site_unit(size: int) -> str:
    """A bare number is read in the site's unit. If we can't learn that, a suffix is safe, but needs LSF 10.1."""
    setting = [os.environ.get("LSF_UNIT_FOR_LIMITS", ""), *_values("LSF_UNIT_FOR_LIMITS", _site_config())][-1]
    unit = {"K": 2**10, "M": 2**20, "G": 2**30}.get(setting[:1].upper())
    return str(in_units(size, unit)) if unit else f"{mebibytes(size)}MB"


def _site_config() -> str:
    try:
        with open(os.path.join(os.environ.get("LSF_ENVDIR", "/etc"), "lsf.conf"), errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _values(key: str, settings: str) -> list[str]:
    return re.findall(rf"""^\s*{key}[ \t]*=[ \t]*["']?(\w+)""", settings, re.MULTILINE)
