"""Slurm."""

import re
from collections.abc import Sequence

from registry.base.backend import WorkerState
from registry.base.errors import RegistryError

from ._commands import user
from ._request import Resources, check_name
from ._script import clock, directive_value, mebibytes
from ._script_scheduler import ScriptScheduler

_QUEUED = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "EXPEDITING"}
_HELD = {"REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_GONE = {
    **dict.fromkeys(("COMPLETED", "FAILED", "DEADLINE"), ""),
    "CANCELLED": "cancelled: ",
    **dict.fromkeys(("PREEMPTED", "NODE_FAIL", "BOOT_FAIL"), "preempted: "),
    "TIMEOUT": "walltime: ",
    "OUT_OF_MEMORY": "memory: ",
}
# Reasons for pending that no amount of waiting ends.
_NEEDS_A_PERSON = re.compile(
    r"held|Partition(Config|TimeLimit|NodeLimit)|BadConstraints|NeverSatisfied|Invalid|NotAllowed|MaxMemPerLimit"
    r"|Max\w+Per(Job|Node)|QOSMin",
    re.IGNORECASE,
)
# These beat a script's directives. A site's default account or partition stays, unless another is asked for.
_OVERRIDES = {
    "walltime": "SBATCH_TIMELIMIT",
    "memory": "SBATCH_MEM_PER_(NODE|CPU|GPU)",
    "gpus": "SBATCH_(GRES|GPUS.*)",
    "queue": "SBATCH_PARTITION",
    "account": "SBATCH_ACCOUNT",
}
_ALWAYS_DROPPED = "(SQUEUE|SCANCEL|SACCT)_.*|SBATCH_(JOB_NAME|ARRAY_INX|WAIT|EXPORT|OUTPUT|ERROR|CLUSTERS)"
_WARNED_FROM = 1200  # the warning can come two minutes before the end, too much of a shorter wall time


class Slurm(ScriptScheduler):
    """Runs workers as Slurm job arrays."""

    _title = "Slurm"
    _submit_command = ("sbatch", "--parsable")
    _directive = "#SBATCH"
    _index_variable = "SLURM_ARRAY_TASK_ID"
    _cores_variable = "SLURM_CPUS_ON_NODE"
    _first_index = 0
    _reserved_flags = frozenset({"-J", "--job-name", "-a", "--array", "-W", "--wait", "-M", "--clusters", "--wrap"})
    _output_flags = frozenset({"-o", "--output"})
    _no_output = "--output=/dev/null"
    _waiting_flags = r"--(?:dependency|begin)(?:=|\s+)VALUE|-[db]\s*VALUE|--hold|-H"
    _takes_nodes = True
    _quota_reached = "SubmitJob|MaxJobCount limit reached|temporarily unable to accept job|job queue full"
    _array_too_large = "Invalid job array specification"
    _keeps_retrying = "temporarily unable to accept job|job queue full"  # the second from Slurm 26.05.2 on
    _queue_full = (
        "SubmitJob|job submit limit|violates accounting|Resource temporarily unavailable|MaxJobCount limit reached"
        f"|{_keeps_retrying}"
    )
    _reply_lost = r"timed out|Zero Bytes|(receive|send|shutdown) failure|Connection reset|Unexpected message"

    def cancel(self, name: str, ids: Sequence[str] | None = None) -> None:
        if ids is not None:
            super().cancel(name, ids)
        else:
            check_name(name)
            self._kill([f"--user={user()}", f"--name={name}"])

    def _flags(self, name: str, size: int, resources: Resources) -> list[str]:
        nodes = resources.get("nodes", 1)
        flags = [f"--job-name={name}", f"--nodes={nodes}", f"--ntasks={nodes}", "--export=ALL", "--open-mode=append"]
        if nodes > 1:
            flags += ["--ntasks-per-node=1", "--no-kill"]
        if size > 1:
            flags.append(f"--array=0-{size - 1}")
        if walltime := resources.get("walltime"):
            flags.append(f"--time={clock(walltime)}")
            if walltime >= _WARNED_FROM:
                flags.append("--signal=USR1@60" if nodes > 1 else "--signal=B:USR1@60")
        if "memory" in resources:
            flags.append(f"--mem={mebibytes(resources['memory'])}M")
        if "cpus" in resources:
            flags.append(f"--cpus-per-task={resources['cpus']}")
        if resources.get("gpus"):
            flags.append(f"--gres=gpu:{resources['gpus']}")
        for key, flag in (("queue", "--partition"), ("account", "--account")):
            if key in resources:
                flags.append(f"{flag}={directive_value(key, resources[key])}")
        return flags

    def _worker_lines(self, command: str, resources: Resources) -> list[str]:
        own, nodes = "export BATCHREG_OWN_JOB=1", resources.get("nodes", 1)
        if nodes == 1:
            return [own, *self._last_lines(command)]
        # With these flags, neither a task that ends nor a node that dies ends any other.
        srun = "srun --no-kill --kill-on-bad-exit=0 --wait=0 --export=ALL --mpi=none --cpu-bind=none"
        if "cpus" in resources:
            srun += f" --cpus-per-task={resources['cpus']}"
        numbered = f'export BATCHREG_INDEX=$((BATCHREG_INDEX * {nodes} + SLURM_PROCID)); exec "$@"'
        return [own, *self._last_lines(f"{srun} /bin/bash -c '{numbered}' bash {command}")]

    def _has_minimum_size(self, job: str) -> bool:
        """Without DenyOnLimit, Slurm takes a job below the minimum of a QOS, and says so only when its turn comes."""
        try:
            listing = self._ask("sacctmgr", "-nP", "show", "qos", "format=Name,MinTRES", timeout=self._patience)
            with_minimum = set(re.findall(r"^([^|\n]+)\|.+$", listing, re.MULTILINE))
            if not with_minimum:
                return False
            own, _, partitions = self._ask("squeue", "-h", f"--jobs={job}", "--format=%q|%P").strip().partition("|")
            described = [self._ask("scontrol", "show", "partition", each) for each in partitions.split(",")]
        except RegistryError:  # as without accounting, where there is no QOS
            return False
        return not with_minimum.isdisjoint([own, *re.findall(r"\sQoS=(\S+)", "".join(described))])

    def _dependency_flag(self, jobs: Sequence[str]) -> str:
        return f"--dependency=afterany:{':'.join(jobs)}"

    def _delay_flag(self, seconds: int) -> str:
        return f"--begin=now+{seconds}"

    def _environment(self, resources: Resources) -> dict[str, str]:
        dropped = re.compile("|".join([_ALWAYS_DROPPED, *(_OVERRIDES[key] for key in resources if key in _OVERRIDES)]))
        return {name: value for name, value in super()._environment(resources).items() if not dropped.fullmatch(name)}

    def _job_in(self, output: str) -> str | None:
        found = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\s*$", output, re.MULTILINE)
        return found[-1] if found else None

    def _element(self, job: str, index: int) -> str:
        return f"{job}_{index}"

    def _job_of(self, id_: str) -> str:
        return id_.partition("_")[0]

    def _list(self, name: str) -> dict[str, WorkerState]:
        # Never by id: asking for one that Slurm has forgotten fails just as an outage does.
        options = ("--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%j|%r")
        return _parse(self._ask("squeue", f"--user={user()}", f"--name={name}", *options), name)

    def _history(self, name: str) -> dict[str, WorkerState]:
        options = ("-X", "-n", "-P", "--starttime=now-7days", "--format=JobID,State,JobName,ExitCode")
        listing = self._ask("sacct", f"--user={user()}", f"--name={name}", *options, timeout=self._patience)
        return {id_: state for id_, state in _parse(listing, name).items() if state.state == "gone"}

    def _kill(self, ids: Sequence[str]) -> None:
        self._ask("scancel", *ids, harmless="Invalid job id|already completing or completed")

    def _site_array_size(self) -> int | None:
        try:
            config = self._ask("scontrol", "show", "config", timeout=self._patience)
        except RegistryError:
            return None
        limits = re.findall(r"(?:^MaxArraySize\s*= |max_array_tasks=)(\d+)", config, re.MULTILINE)
        return max(1, min(map(int, limits))) if limits else None


def _parse(listing: str, name: str) -> dict[str, WorkerState]:
    workers = {}
    for line in listing.splitlines():
        fields = [field.strip() for field in line.split("|", 3)]
        if len(fields) == 4 and fields[2] == name:
            for id_ in _expanded(fields[0]):
                if fields[1] != "REVOKED" or id_ not in workers:  # the copy that does run may be listed too
                    workers[id_] = _state(fields[1], fields[3])
    return workers


def _expanded(id_: str) -> list[str]:
    """Tasks that were cancelled before they started stay in one row, as in 12_[0,3-7]."""
    job, bracket, ranges = id_.partition("_[")
    if not bracket:
        return [id_]
    spans = re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?(?:%\d+)?[,\]]", ranges)
    return [f"{job}_{i}" for low, high, step in spans for i in range(int(low), int(high or low) + 1, int(step or 1))]


def _state(words: str, reason: str) -> WorkerState:
    state = words.partition(" ")[0]  # as in "CANCELLED by 1000"
    reason = "" if reason in ("None", "0:0") else reason
    if state in _GONE:
        return WorkerState("gone", _GONE[state] + words + (f" ({reason})" if reason else ""))
    if state == "REVOKED":
        # Only this cluster's copy is over. If the job's heartbeats stop, nothing here says that it still runs.
        return WorkerState("gone", "REVOKED: another cluster of the federation has taken the job")
    if state in _HELD or (state in _QUEUED and _NEEDS_A_PERSON.search(reason)):
        return WorkerState("held", reason or state)
    if state in _QUEUED:
        return WorkerState("queued", reason)
    # Also a word we don't know: the vocabulary grows, and "gone" is the one dangerous guess.
    return WorkerState("running", "" if state == "RUNNING" else state)
