"""Where each kind of file lives, and the marker that says what a folder is. docs/format.md describes them."""

import json
import os
import re
from typing import NamedTuple

from registry.base.errors import DamageError, RegistryError
from registry.store.storage.files import Files, random_name

MARKER = "registry.json"
LOG = "log"
JOINED = "joined"
COPIED = "copied"
OWN_FOLDERS = (LOG, "objects", "jobs", "runs", "results", "dirs")

_STEP_NAME = re.compile(r"(\d+)\.(\d+)(\.buffer(?:\.\d+)?)?")
_HINT_NAME = re.compile(r"(\d+)\.(\d+)\.(open|held|joined)")
_OWN_NAME = re.compile(
    r"(log/\d+(\.checkpoint(\.\d+)?)?\.json|objects/[0-9a-f]{64}"
    r"|(jobs|results)/(\d+/|history\.)[0-9a-f]{16}\.(parquet|groups|json))"
    r"(\.[0-9a-f]{16}\.tmp)?|(runs/[0-9a-f]{16}|dirs/\d+/\d+\.\d+)/.*",
    re.DOTALL,
)
FORMAT = 2  # the one that this version writes; it reads all up to it


def is_ours(path: str) -> bool:
    """Anything else in a registry's folder is the user's."""
    return bool(_OWN_NAME.fullmatch(path))


def commit(number: int) -> str:
    return f"{LOG}/{number:08}.json"


def jobs(map_number: int) -> str:
    return f"jobs/{map_number}"


def new_jobs_file(map_number: int) -> str:
    return f"{jobs(map_number)}/{random_name()}.parquet"


def new_results_file(map_number: int) -> str:
    return f"results/{map_number}/{random_name()}.parquet"


def new_history_file() -> str:
    return f"results/history.{random_name()}.json"


def run(submission: str) -> str:
    return f"runs/{submission}"


def chunks(submission: str) -> str:
    return f"{run(submission)}/chunks"


def step(submission: str, chunk: int, number: int) -> str:
    return f"{chunks(submission)}/{chunk}.{number}"


def buffer(submission: str, chunk: int, number: int) -> str:
    return f"{step(submission, chunk, number)}.buffer"


def parse_chunks(names: list[str]) -> tuple[dict[int, int], dict[tuple[int, int], int]]:
    """Each chunk's latest step, and how many files the buffer of each step has."""
    latest: dict[int, int] = {}
    buffers: dict[tuple[int, int], int] = {}
    for match in filter(None, map(_STEP_NAME.fullmatch, names)):
        chunk, number = int(match[1]), int(match[2])
        if match[3]:
            buffers[chunk, number] = buffers.get((chunk, number), 0) + 1
        elif number >= latest.get(chunk, 0):
            latest[chunk] = number
    return latest, buffers


def hint(submission: str, chunk: int, number: int, word: str) -> str:
    """Lets a listing tell that a step is `open`, `held` or `joined`, so that workers need not read it."""
    return f"{step(submission, chunk, number)}.{word}"


def parse_hints(names: list[str]) -> set[tuple[int, int, str]]:
    return {(int(match[1]), int(match[2]), match[3]) for match in map(_HINT_NAME.fullmatch, names) if match}


def offers(submission: str) -> str:
    """Where idle workers ask for work, and busy ones answer."""
    return f"{run(submission)}/offers"


def space_flag(submission: str, problem: str = "ok") -> str:
    """Renaming a file needs no space, so this one can report that there is none."""
    return f"{chunks(submission)}/space.{problem}"


def parse_space_flag(names: list[str]) -> str | None:
    return next((problem for problem in ("ENOSPC", "EDQUOT") if f"space.{problem}" in names), None)


def copied_flag(submission: str) -> str:
    """Says that `copy_to` wrote this run, so that no worker will ever add to it."""
    return f"{chunks(submission)}/{COPIED}"


def new_sealed_file(submission: str, chunk: int) -> str:
    return f"{run(submission)}/data/{chunk}.{random_name()}.parquet"


def new_run_file(submission: str, kind: str, ending: str) -> str:
    return f"{run(submission)}/{kind}.{random_name()}.{ending}"


def beats(submission: str) -> str:
    return f"{run(submission)}/beats"


def beat(submission: str, worker: str) -> str:
    return f"{beats(submission)}/{worker}"


def logs(submission: str) -> str:
    return f"{run(submission)}/logs"


def worker_log(submission: str, launch: int, index: int | str) -> str:
    return f"{logs(submission)}/{launch}.{index}.log"


def job_dir(job_id: int, epoch: int) -> str:
    return f"dirs/{job_id // 1000}/{job_id}.{epoch}"


def parse_job_dir(path: str) -> tuple[int, int] | None:
    match = re.match(r"dirs/\d+/(\d+)\.(\d+)/", path)
    return (int(match[1]), int(match[2])) if match else None


class Marker(NamedTuple):
    format: int
    id: str

    def to_bytes(self) -> bytes:
        return json.dumps(self._asdict()).encode() + b"\n"


def read_marker(files: Files) -> Marker | None:
    """None if there is no registry there."""
    if files.folder and os.path.isfile(files.folder):
        raise RegistryError(f"{files.url} is a file. A registry is a folder: choose a new or empty one.")
    try:
        fields = json.loads(files.read(MARKER))
        version = fields["format"]
        if type(version) is int and version >= 1:
            check_format(version, files.url)
            return Marker(version, str(fields["id"]))
    except FileNotFoundError:
        if commit(1).partition("/")[2] not in files.list(LOG):
            return None
        if MARKER in files.list(""):  # another driver has just created it
            return read_marker(files)
    except (ValueError, KeyError, TypeError):
        pass
    raise DamageError(
        f"{files.where(MARKER)} is missing, damaged or not ours. If this is a registry, write "
        f'{{"format": {FORMAT}, "id": "restored"}} into that file, then run `batchreg verify`.'
    )


def check_format(version: int, registry: str) -> None:
    if version > FORMAT:
        raise RegistryError(
            f"{registry} has format version {version}, and this batch-registry reads up to version {FORMAT}. "
            "Upgrade batch-registry to open it."
        )
