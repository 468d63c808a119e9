"""Which of the driver's variables make sense on another machine."""

import os
import re
from collections.abc import Mapping

# What a scheduler tells a job about itself. Left in place, it would bind the new job to the old one's cores.
_ALLOCATION = re.compile(
    r"SLURM_(?!(CONF|CONF_SERVER|CLUSTERS|JWT)$).*|SLURMD_.*|SRUN_.*|PMIX?_.*"
    r"|SGE_(O_.*|TASK_.*|JOB_.*|STD.*_PATH|CWD_PATH|BINDING|HGR_.*|ACCOUNT)"
    r"|JOB_(ID|NAME|SCRIPT)|NSLOTS|NHOSTS|NQUEUES|PE|PE_HOSTFILE|RESTARTED"
    r"|LSB_(JOB(?!_REPORT_MAIL|_MEMLIMIT|_CPULIMIT).*|DJOB_.*|HOSTS|MCPU_HOSTS|QUEUE|BIND_.*|AFFINITY_.*|BATCH_JID)"
    r"|PBS_(O_.*|JOB.*|ARRAY.*|NODE.*|NUM_.*|NP|QUEUE|TASKNUM|VNODENUM|ENVIRONMENT|GPUFILE|WALLTIME|MOMPORT)|NCPUS"
    r"|_CONDOR_(JOB_.*|MACHINE_AD|SLOT.*|SCRATCH_DIR|ANCESTOR_.*|CHIRP_CONFIG|WRAPPER_ERROR_FILE|Assigned.*)"
    r"|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|BATCHREG_(INDEX|CORES|OWN_JOB)"
)
_LOGIN = re.compile(
    r"HOME|USER|LOGNAME|SHELL|HOSTNAME|PWD|TMPDIR|DISPLAY|KRB5CCNAME|SSH_.*|DBUS_.*|XDG_(RUNTIME|SESSION)_.*"
)
_KEPT = "BATCHREG_KEPT_"


def outside_allocation() -> dict[str, str]:
    """Our environment, as if we were not inside a scheduler's job."""
    environment = {name: value for name, value in os.environ.items() if not _ALLOCATION.fullmatch(name)}
    if os.environ.keys() & {"SLURM_JOB_ID", "SGE_TASK_ID", "LSB_JOBID", "PBS_JOBID"}:
        environment.pop("TMPDIR", None)  # it goes when that job ends
    if scratch := os.environ.get("_CONDOR_SCRATCH_DIR"):  # likewise, under several names
        environment = {name: value for name, value in environment.items() if value != scratch}
    if "PBS_JOBID" in os.environ and os.environ.get("OMP_NUM_THREADS") == os.environ.get("NCPUS"):
        environment.pop("OMP_NUM_THREADS", None)  # set by PBS, not by the user
    for name in [name for name in environment if name.startswith(_KEPT)]:
        environment[name.removeprefix(_KEPT)] = environment.pop(name)
    return environment


def keeping_ours(passed: Mapping[str, str]) -> dict[str, str]:
    """`passed`, for a job that submits jobs in its turn: its `outside_allocation` gets back what is lost on the way."""
    ours = outside_allocation()
    lost = (ours.keys() - passed.keys()) | (ours.keys() & {"TMPDIR", "OMP_NUM_THREADS"})
    return {**passed, **{_KEPT + name: ours[name] for name in lost}}


def portable() -> dict[str, str]:
    """What a worker on another host takes from us."""
    return {name: value for name, value in outside_allocation().items() if not _LOGIN.fullmatch(name)}


def host_specific() -> dict[str, str]:
    """What a worker on this host takes from the process that starts it here."""
    return {name: value for name, value in os.environ.items() if _LOGIN.fullmatch(name) or _ALLOCATION.fullmatch(name)}
