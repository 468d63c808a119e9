"""The queue behind every stand-in: one JSON file under a lock, and a process for each job that runs its tasks."""

import contextlib
import fcntl
import json
import os
import shlex
import signal
import subprocess
import time
import typing

DEFAULTS = {
    "max_array_size": 1000,
    "max_queued": 10_000,
    "slots": 8,  # 0 keeps everything queued
    "failing_polls": 0,
    "silent_polls": 0,  # print nothing, and exit with 0
    "hanging_polls": 0,
    "submit_faults": [],  # one for each submit: "", "down", "reply lost", "request lost", "hang" or "all end first"
    "history": True,
}


class Refused(Exception):
    """Its argument is a key of the dialect's messages."""


class Waits(typing.NamedTuple):
    """What keeps a job queued: other jobs, by number, and a time."""

    jobs: typing.Sequence[int] = ()
    begin: float = 0
    only_for_live: bool = False  # it is refused if one of those has ended
    only_for_those_that_run: bool = False  # it is deleted if one of those is deleted before it has run


class Queue:
    def __init__(self, folder):
        self.folder = str(folder)

    @contextlib.contextmanager
    def state(self):
        with open(f"{self.folder}/state.json", "a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            before = file.read()
            state = json.loads(before or json.dumps({**DEFAULTS, "last_job": 100, "tasks": []}))
            yield state
            if (after := json.dumps(state)) != before:
                file.truncate(0)
                file.write(after)

    def tasks(self):
        """For a poll."""
        with self.state() as state:
            fault = next((key for key in ("failing_polls", "silent_polls", "hanging_polls") if state[key]), None)
            if fault:
                state[fault] -= 1
        if fault == "hanging_polls":
            self._hang()
        if fault:
            raise Refused("down") if fault == "failing_polls" else SystemExit(0)
        return state["tasks"]

    def submit(self, script, name, indices, variables, *, account=None, held=False, inherit=True, waits=None):
        """`indices` is [None] for a plain job. `variables(job, index)` gives the scheduler's own for one task."""
        waits = waits or Waits()
        with self.state() as state:
            fault = state["submit_faults"].pop(0) if state["submit_faults"] else ""
        if fault in ("down", "request lost"):
            raise Refused("down" if fault == "down" else "lost")
        if fault == "all end first":
            self.end(lambda task: True)
            fault = ""
        with self.state() as state:
            if waits.only_for_live and set(waits.jobs) - _live_jobs(state):
                raise Refused("dependency")
            if account == "nobody":
                raise Refused("account")
            if len(indices) > state["max_array_size"] or (indices[-1] or 0) > state["max_array_size"]:
                raise Refused("array")
            if sum(task["state"] != "ended" for task in state["tasks"]) + len(indices) > state["max_queued"]:
                raise Refused("full")
            job = state["last_job"] = state["last_job"] + 1
            task = {"job": job, "name": name, "state": "held" if held else "queued", "cause": "", "code": None}
            task |= {"awaited": list(waits.jobs), "begin": waits.begin}
            state["tasks"] += [{**task, "index": index} for index in indices]
        with open(f"{self.folder}/{job}.sh", "w") as file:
            file.write(script)
        if os.fork() == 0:
            try:
                self._run(job, variables, dict(os.environ) if inherit else {"PATH": os.defpath}, waits)
            finally:
                os._exit(0)
        if fault == "hang":
            self._hang()
        if fault:
            raise Refused("lost")
        return job

    def end(self, chosen, cause="cancelled", signal_number=signal.SIGTERM):
        """End the live tasks for which `chosen` is true, and say how many there were."""
        with self.state() as state:
            tasks = [task for task in state["tasks"] if task["state"] != "ended" and chosen(task)]
            for task in tasks:
                task["cause"] = cause
                if task["state"] != "running":
                    task["state"] = "ended"
                    continue
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(task["pid"], signal_number)
        return len(tasks)

    def _hang(self):
        open(f"{self.folder}/hanging", "w").close()
        time.sleep(600)

    def _run(self, job, variables, environment, waits):
        os.setsid()
        for descriptor in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        processes, live = {}, True
        while live:
            with self.state() as state:
                free = state["slots"] - sum(task["state"] == "running" for task in state["tasks"])
                live = [task for task in state["tasks"] if task["job"] == job and task["state"] != "ended"]
                for task in live:
                    index = task["index"]
                    if task["awaited"] and waits.only_for_those_that_run and _never_ran(state, task["awaited"]):
                        task.update(state="ended", cause="cancelled")
                    task["awaited"] = sorted(_live_jobs(state).intersection(task["awaited"]))
                    if task["state"] == "queued" and free > 0 and not task["awaited"] and time.time() >= task["begin"]:
                        processes[index] = subprocess.Popen(
                            ["bash", f"{self.folder}/{job}.sh"],
                            env={**environment, **variables(job, index)},
                            cwd="/",  # like a real one, it doesn't start where the user was
                            start_new_session=True,
                        )
                        task.update(state="running", pid=processes[index].pid)
                        free -= 1
                    elif task["state"] == "running" and (code := processes[index].poll()) is not None:
                        task.update(state="ended", code=code if code >= 0 else 128 - code)
            time.sleep(0.1)


def _live_jobs(state):
    return {task["job"] for task in state["tasks"] if task["state"] != "ended"}


def _never_ran(state, jobs):
    return set(jobs) - _live_jobs(state) - {task["job"] for task in state["tasks"] if "pid" in task}


def local_time(text, form):
    try:
        return time.mktime(time.strptime(text, form))
    except ValueError:
        raise Refused("flag") from None


def directives(script, prefix, valued, bare=()):
    """A script's flags, each with the list of its values. A flag that the manual doesn't have is refused."""
    lines = [line.removeprefix(prefix) for line in script.splitlines() if line.startswith(prefix + " ")]
    words, flags = iter(shlex.split(" ".join(lines))), {}
    for word in words:
        flag, equals, value = word.partition("=") if word.startswith("--") else (word, "", "")
        if flag not in (*valued, *bare):
            raise Refused("flag")
        flags.setdefault(flag, []).append(value if equals or flag in bare else next(words))
    return flags


def span(text):
    low, high = text.split("-")
    return list(range(int(low), int(high) + 1))


def after(flag, args):
    return args[args.index(flag) + 1] if flag in args else None
