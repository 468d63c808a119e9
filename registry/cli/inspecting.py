"""batchreg info, errors, log and report."""

import json
import re
import shlex
import sys
import textwrap
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import click

from registry.base.errors import suggest
from registry.base.terminal import harmless
from registry.base.units import show_count
from registry.cli.options import existing, json_flag, selection
from registry.cli.output import say, show, show_json, show_json_array, show_table
from registry.cli.watching import looks_at

if TYPE_CHECKING:
    from registry.api.selection import Selection

CallLog = tuple[dict[str, Any], bytes]  # whose it is, and its content

_TRACEBACKS_SHOWN = 5


@click.command()
@selection
@json_flag
def errors(jobs: "Selection", as_json: bool) -> None:
    """List the failed and lost jobs by cause.

    Each cause has a count and an example. The commonest come first, with their tracebacks.

    \b
    Example:
      batchreg errors runs/a --map fit
    """
    from registry.reading.failures import causes

    if as_json:
        table = jobs.errors().to_arrow()
        return show_table(table.schema, table.to_batches(), as_json=True)
    files, snapshot = jobs._store.files, jobs._driver.look(jobs._ids).snapshot
    if not (found := causes(files, snapshot, jobs._among(snapshot))):
        return say("No job is failed or lost.")
    for rank, cause in enumerate(found):
        place = f" at {cause.place}" if cause.place else ""
        show(f"{show_count(cause.count, 'job')} of {cause.map}: {cause.kind}{place}")
        story = cause.traceback if cause.traceback and rank < _TRACEBACKS_SHOWN else cause.error
        show(textwrap.indent(f"For example job {cause.job_id} ({cause.arguments}):\n{story.rstrip()}\n", "  "))
    if raised := next((cause for cause in found if cause.kind == "exception"), None):
        replay = f"import registry; registry.Registry({json.dumps(files.url)}).debug({raised.job_id})"
        sys.stdout.flush()
        say(f"To replay job {raised.job_id}, run this, and then `import pdb; pdb.pm()`:")
        say(f"  python -i -c {shlex.quote(replay)}")


@click.command()
@selection
@click.argument("job_id", type=int, required=False)
@click.option("--search", metavar="REGEX", help="Only the lines that match.")
@click.option("--worker", metavar="NAME", help="The end of a worker's own log instead: a name such as 0.3, or all.")
@click.option("--follow", "-f", is_flag=True, help="Go on showing what is printed, until the jobs end.")
@json_flag
def log(
    jobs: "Selection", job_id: int | None, search: str | None, worker: str | None, follow: bool, as_json: bool
) -> None:
    """Show or search what the calls printed.

    Without JOB_ID it covers all the selected jobs, and each line starts with its job's id. A running call's
    output is at most a heartbeat late.

    \b
    Example:
      batchreg log runs/a 17 --follow
      batchreg log runs/a --search "did not converge" --where "n < 20"
      batchreg log runs/a --worker all
    """
    if worker is not None and (job_id is not None or jobs._ids is not None):
        raise ValueError("A worker's own log belongs to no job, so --worker goes without JOB_ID, --map and --where.")
    if worker is not None and follow:
        raise ValueError("--follow is for what calls print, so it goes without --worker.")
    if job_id is not None:
        jobs = _only(jobs, job_id)
    if follow:
        logs = _followed_logs(jobs, whole_lines=job_id is None or search is not None)
    elif worker is None:
        logs = _job_logs(jobs)
    else:
        logs = _worker_logs(jobs, worker)
    if search is not None:
        try:
            logs = _matching(logs, re.compile(search))
        except re.error as error:
            raise ValueError(f"--search takes a regular expression: {error}. Put \\ before a literal sign.") from None
    if as_json:
        entries = (owner | {"log": content.decode(errors="replace")} for owner, content in logs)
        return show_json_array(json.dumps(entry).encode() for entry in entries)
    is_empty = True
    for owner, content in logs:
        is_empty = False
        if job_id is None:
            label = "/".join(map(str, owner.values())).encode()
            content = b"".join(b"%s: %s\n" % (label, line) for line in content.splitlines())
        if sys.stdout.isatty():
            text = re.sub(rb"\r\n?", b"\n", content).decode(errors="backslashreplace")
            print(harmless(text), end="" if follow or text.endswith("\n") else "\n")
        else:
            sys.stdout.buffer.write(content)  # exactly the bytes that were printed
    if is_empty:
        say("No line matches." if search is not None else _why_no_log(jobs, job_id))


def _only(jobs: "Selection", job_id: int) -> "Selection":
    from registry.store.format.ids import IdSet

    snapshot = jobs._store.snapshot()
    snapshot.state.map_of(job_id)  # raises if there is no such job
    return jobs._subset(jobs._among(snapshot) & IdSet.of([job_id]))


def _job_logs(jobs: "Selection") -> Iterator[CallLog]:
    from registry.reading.logs import job_logs

    snapshot = jobs._store.snapshot()
    return (
        ({"job_id": each}, content) for each, content in job_logs(jobs._store.files, snapshot, jobs._among(snapshot))
    )


def _followed_logs(jobs: "Selection", *, whole_lines: bool) -> Iterator[CallLog]:
    from registry.reading.logs import followed_logs

    looks = ((look.observation.snapshot, look.overview.jobs) for look in looks_at(jobs))
    for job_id, content in followed_logs(looks, jobs._store.files, whole_lines=whole_lines):
        yield {"job_id": job_id}, content
        sys.stdout.flush()  # by now it has been written, and the next may be long in coming


def _worker_logs(jobs: "Selection", wanted: str) -> Iterator[CallLog]:
    from registry.dispatch.history import histories

    found = histories(jobs._store)
    known = {_node_name(name) for history in found for name in (*history["workers"], *history["logs"])}
    if wanted != "all" and _node_name(wanted) not in known:
        raise ValueError(f"There is no worker {wanted!r}. {suggest(wanted, ['all', *sorted(known)[:20]])}")
    return (
        ({"submission": history["submission"], "worker": name}, text.encode())
        for history in found
        for name, text in sorted(history["logs"].items())
        if wanted in ("all", name) or _node_name(wanted) == name
    )


def _node_name(worker: str) -> str:
    """The processes 0.3.0 and 0.3.1 share the log 0.3."""
    return ".".join(worker.split(".")[:2])


def _matching(logs: Iterable[CallLog], pattern: re.Pattern[str]) -> Iterator[CallLog]:
    for owner, content in logs:
        if lines := [line for line in content.splitlines() if pattern.search(line.decode(errors="replace"))]:
            yield owner, b"\n".join(lines) + b"\n"


def _why_no_log(jobs: "Selection", job_id: int | None) -> str:
    snapshot = jobs._store.snapshot()
    if job_id is not None and job_id not in snapshot.done and job_id not in snapshot.failed:
        return f"Job {job_id} has not ended, and no output of it has reached the registry yet."
    return "Nothing was printed, or logs were switched off in batchreg.toml."


@click.command()
@selection
@click.argument("file")
def report(jobs: "Selection", file: str) -> None:
    """Write one HTML page on how the jobs ran.

    \b
    Example:
      batchreg report runs/a report.html
    """
    jobs.report(file)
    say(f"Wrote {file}.")


@click.command()
@click.argument("registry")
@click.option("--map", "map_name", metavar="NAME", help="Only this map.")
@click.option("--source", is_flag=True, help="Print the source text of each version too.")
@json_flag
def info(registry: str, map_name: str | None, source: bool, as_json: bool) -> None:
    """Tell what each map is, and what it was made from.

    It runs none of the registry's code.

    \b
    Example:
      batchreg info runs/a --map fit --source
    """
    reg = existing(registry)
    found = (reg if map_name is None else reg[map_name]).info()
    if as_json:
        show_json(found._as_json(with_source=source))
    else:
        show(found._text(with_source=source))


COMMANDS = (info, errors, log, report)
