"""What a worker leaves beside its results: a heartbeat for each of its processes, and its own log."""

from dataclasses import dataclass
from typing import Any

from registry.base.errors import DamageError
from registry.store import layout
from registry.store.documents import build, read_document
from registry.store.files import Files

START_FAILED = "batchreg: the worker failed to start"


@dataclass(frozen=True)
class Beat:
    time: float
    started: float
    host: str
    process: dict[str, Any]
    commit: int  # the last one that it has acted on
    end: str = ""  # why it exited: finished, preempted, walltime, memory or error
    error: str = ""
    ready: float = 0.0  # when its first call began
    busy: float = 0.0  # seconds in the user's function
    storing: float = 0.0  # seconds in file operations
    recycles: int = 0
    memory: int = 0


def read_beat(files: Files, submission: str, worker: str) -> Beat | None:
    try:
        return build(Beat, read_document(files, layout.beat(submission, worker)))
    except (FileNotFoundError, DamageError):
        return None
