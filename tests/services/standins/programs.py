"""Puts one dialect's programs in a folder, and lets a test look at and meddle with their queue."""

import json
import os
import signal
import sys
from importlib import import_module
from pathlib import Path

from .queue import Queue, Refused

PROGRAM = """#!{python} -IS
import sys
sys.path.insert(0, {tests!r})
from services.standins.programs import main
main({dialect!r}, {program!r}, {folder!r})
"""


class StandIn:
    def __init__(self, dialect, folder):
        self.folder, self.queue, self.dialect = folder, Queue(folder), import_module(f".{dialect}", __package__)
        folder.mkdir()
        (folder / "calls").touch()
        values = {"python": sys.executable, "tests": str(Path(__file__).parents[2]), "folder": str(folder)}
        for program in self.dialect.PROGRAMS:
            (folder / program).write_text(PROGRAM.format(dialect=dialect, program=program, **values))
            (folder / program).chmod(0o755)

    def set(self, **settings):
        with self.queue.state() as state:
            assert settings.keys() <= state.keys()
            state.update(settings)

    def get(self, setting):
        with self.queue.state() as state:
            return state[setting]

    def tasks(self, *states):
        return {self.dialect.id_of(task): task for task in self.get("tasks") if not states or task["state"] in states}

    def calls(self, program=None):
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [call for call in calls if program in (None, call["program"])]

    def scripts(self):
        """Those that were accepted."""
        return [path.read_text() for path in sorted(self.folder.glob("*.sh"))]

    def end(self, id_, cause, signal_number=signal.SIGKILL):
        return self.queue.end(lambda task: self.dialect.id_of(task) == id_, cause, signal_number)

    def stop(self):
        self.queue.end(lambda task: True, signal_number=signal.SIGKILL)


def main(dialect, program, folder):
    module = import_module(f".{dialect}", __package__)
    script = sys.stdin.read() if program == module.PROGRAMS[0] else ""
    with open(f"{folder}/calls", "a") as calls:
        calls.write(json.dumps({"program": program, "args": sys.argv[1:], "variables": list(os.environ)}) + "\n")
    try:
        getattr(module, program)(Queue(folder), sys.argv[1:], script)
    except Refused as refusal:
        print(module.MESSAGES[refusal.args[0]], file=sys.stderr)
        sys.exit(module.FAILURE)
