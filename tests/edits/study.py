"""Calls that leave a line each, so that a test can tell which were made. A file that is appended to is no source."""

from pathlib import Path


def called(*words):
    with open("calls.log", "a") as log:
        print(*words, file=log)


def calls():
    """Those since the last look."""
    log = Path("calls.log")
    lines = sorted(log.read_text().splitlines()) if log.exists() else []
    log.unlink(missing_ok=True)
    return lines


def run(jobs, **options):
    return list(jobs.submit(**{"workers": 1, "unattended": False, **options}).results())


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(str(text))
