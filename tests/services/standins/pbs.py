"""PBS Professional's qsub, qselect, qstat and qdel. Torque's differ where `torque` is true."""

import os
import re
import sys
import textwrap

from .queue import Refused, Waits, after, directives, local_time, span

PROGRAMS = ("qsub", "qselect", "qstat", "qdel")
FAILURE = 1
MESSAGES = {
    "down": "Connection refused\ncannot connect to server head (errno=15010)",
    "lost": "qsub: End of File",
    "array": "qsub: Array job exceeds server or queue size limit",
    "full": "qsub: would exceed queue generic's per-user limit",
    "account": "qsub: Invalid Account",
    "dependency": "qsub: Job has finished",
    "flag": "qsub: invalid option",
}
RESOURCES = r"walltime=\d+:\d\d:\d\d|select=1:ncpus=\d+(:mem=\d+mb)?(:ngpus=\d+)?"
TORQUE_RESOURCES = r"walltime=\d+:\d\d:\d\d|mem=\d+mb|nodes=1:ppn=\d+(:gpus=\d+)?"


def id_of(task):
    return str(task["job"]) + ("" if task["index"] is None else f"[{task['index']}]")


def _parent(task):
    return str(task["job"]) + ("" if task["index"] is None else "[]")


def qsub(queue, args, script, torque=False):
    array, index_name = ("-t", "PBS_ARRAYID") if torque else ("-J", "PBS_ARRAY_INDEX")
    flags = directives(
        script, "#PBS", [array, "-N", "-S", "-j", "-m", "-l", "-q", "-A", "-o", "-W", "-a"], ["-V", "-h"]
    )
    indices = span(flags[array][0]) if array in flags else [None]
    known = all(re.fullmatch(TORQUE_RESOURCES if torque else RESOURCES, request) for request in flags["-l"])
    if not known or (indices == [1] and not torque):
        raise Refused("flag")

    def variables(job, index):
        own = {"PBS_JOBID": f"{job}.head", "PBS_O_PATH": os.environ["PATH"], "PATH": os.defpath}
        return own | ({} if index is None else {index_name: str(index)})

    options = {"account": flags.get("-A", [None])[0], "held": "-h" in flags, "inherit": "-V" in flags}
    job = queue.submit(script, flags["-N"][0], indices, variables, waits=_waits(flags, torque), **options)
    print(f"{job}{'[]' if array in flags else ''}.head.example.org")


def _waits(flags, torque):
    """Torque has one keyword for arrays and another for plain jobs."""
    form = r"afterany(:\d+)+|afteranyarray(:\d+\[\])+" if torque else r"afterany(:\d+(\[\])?)+"
    if not all(re.fullmatch(f"depend=({form})", text) for text in flags.get("-W", ())):
        raise Refused("flag")
    jobs = [int(job) for text in flags.get("-W", ()) for job in re.findall(r"\d+", text)]
    begin = local_time(flags["-a"][0], "%Y%m%d%H%M.%S") if "-a" in flags else 0
    return Waits(jobs, begin, only_for_live=True, only_for_those_that_run=not torque)


def _visible(queue, args, torque):
    """Torque keeps an ended job for a while. PBS shows it only with -x, or while its array lives."""
    with queue.state() as state:
        if "-x" in args and not state["history"]:
            sys.exit("PBS is not configured to maintain job history")
    tasks = queue.tasks()
    live = {task["job"] for task in tasks if task["state"] != "ended"}
    return [task for task in tasks if torque or "-x" in args or task["job"] in live]


def qselect(queue, args, _, torque=False):
    tasks = [task for task in _visible(queue, args, torque) if after("-N", args) in (None, task["name"])]
    for job in dict.fromkeys(map(_parent, tasks)):
        print(f"{job}.head")


def qstat(queue, args, _, torque=False):
    tasks, unknown = _visible(queue, args, torque), False
    statuses = {"memory": -10, "walltime": -11} if torque else {"memory": -27, "walltime": -29, "preempted": -20}
    for job in (arg.partition(".")[0] for arg in args if not arg.startswith("-")):
        own = [task for task in tasks if _parent(task) == job]
        if not own:
            print(f"qstat: {_unknown(job, torque)} {job}.head", file=sys.stderr)
            unknown = True
        elif "[]" in job and not torque:
            _show(job, {"Job_Name": own[0]["name"], "job_state": "H" if own[0]["state"] == "held" else "B"})
        for task in own if "-t" in args or "[]" not in job else ():
            ended = "C" if torque else "X" if task["index"] else "F"
            held = "Q" if task["index"] and not torque else "H"  # OpenPBS shows the hold only on the array
            fields = {
                "Job_Name": task["name"] + (f"-{task['index']}" if torque and task["index"] else ""),
                "job_state": {"queued": "Q", "held": held, "running": "R"}.get(task["state"], ended),
                "Variable_List": ",".join(f"NAME_{i}=job_state = F" for i in range(20)),
            }
            if task["state"] == "ended":
                fields["exit_status" if torque else "Exit_status"] = statuses.get(task["cause"], task["code"] or 0)
                if not torque:
                    ending = "failed" if task["code"] else "finished"
                    if task["cause"] == "cancelled":
                        ending = "terminated by ann@login1"
                    fields["comment"] = f"Job run at Mon Jan 05 at 10:00 on (node1:ncpus=1) and {ending}"
            elif task["awaited"]:
                depend = ":".join(["afterany", *(f"{job}.head" for job in task["awaited"])])
                fields |= {"job_state": "H", "Hold_Types": "s", "depend": depend}
            _show(id_of(task), fields)
    sys.exit(153 if unknown else 0)


def _unknown(id_, torque):
    return "Unknown Array ID" if torque and "[]" in id_ else "Unknown Job Id"


def _show(id_, fields):
    print(f"Job Id: {id_}.head.example.org")
    for key, value in fields.items():
        print("\n\t".join(textwrap.wrap(f"    {key} = {value}", 78, drop_whitespace=False)))
    print()


def qdel(queue, args, _, torque=False):
    missed = [id_ for id_ in args if not queue.end(lambda task, id_=id_: id_ in (_parent(task), id_of(task)))]
    for id_ in missed:
        print(f"qdel: {_unknown(id_, torque)} {id_}.head", file=sys.stderr)
    sys.exit(153 if missed else 0)
