"""batchreg submit, wait, status, cancel, reset and remove."""

import sys
from typing import TYPE_CHECKING, Any

import click

from registry.base.errors import RegistryError
from registry.base.units import show_count, to_seconds
from registry.cli.options import backend_option, json_flag, resource_options, selection
from registry.cli.output import say, show, show_json, show_outcome

if TYPE_CHECKING:
    from registry.api.selection import Selection
    from registry.dispatch.status import Status

_yes_flag = click.option("--yes", "-y", is_flag=True, help="Don't ask.")


@click.command()
@selection
@click.option("--chunks", metavar="N", type=int, help="Cut the jobs into this many chunks.")
@click.option("--chunk-size", metavar="N", type=int, help="Or into chunks of this many jobs.")
@click.option("--cost", metavar="SQL", help="An expression over the arguments. Chunks get equal total cost.")
@backend_option
@click.option("--workers", metavar="N", type=int, help="How many workers run at once.")
@resource_options
@click.option("--call-timeout", metavar="DURATION", help="The limit for one call.")
@click.option("--retries", metavar="N", type=int, help="Further tries of a call that raised.")
@click.option("--crash-limit", metavar="N", type=int, help="Fail a call that has killed its process this often.")
@click.option("--max-failures", metavar="N", type=int, help="Stop when a worker has seen this many failures.")
@click.option("--run-once", is_flag=True, help="Never start a call again that may have started.")
@click.option("--recycle-calls", metavar="N", type=int, help="Replace the calling process after this many calls.")
@click.option("--recycle-memory", metavar="SIZE", help="Replace it above this much memory.")
@click.option("--recycle-slowdown", metavar="X", type=float, help="Replace it when calls get this many times slower.")
@click.option("--flush-interval", metavar="DURATION", help="The longest that a result waits to be written.")
@click.option("--dry-run", is_flag=True, help="Print the job script, and submit nothing.")
@json_flag
def submit(jobs: "Selection", dry_run: bool, as_json: bool, **options: Any) -> None:
    """Start the jobs that are not done, queued or running.

    It returns at once, and the workers go on. What is not given here comes from batchreg.toml.

    \b
    Example:
      batchreg submit runs/a --backend slurm --chunks 300 --walltime 2h --memory 4GB
    """
    from registry.base.config import load_config
    from registry.dispatch import submitting
    from registry.dispatch.request import make_request

    config = load_config()
    arguments = (jobs._store, jobs._watch, config, jobs._ids, make_request(config, options))
    nothing = "There is nothing to submit."
    if not dry_run:
        jobs._store.check_writable("submit")
        count = submitting.submit(*arguments)
        show_outcome(f"Submitted {show_count(count, 'job')}." if count else nothing, {"submitted": count}, as_json)
    elif as_json:
        show_json({"script": submitting.submit_script(*arguments)})
    elif script := submitting.submit_script(*arguments):
        show(script.rstrip("\n"))
    else:
        say(nothing if script is None else "This backend has no job script to show.")


@click.command()
@selection
@click.option("--timeout", metavar="DURATION", help="Give up waiting after this long. The jobs continue.")
@json_flag
def wait(jobs: "Selection", timeout: str | None, as_json: bool) -> None:
    """Wait for the jobs, and replace lost workers.

    The exit code is 1 if a job is failed or lost, or if the time ran out.

    \b
    Example:
      batchreg wait runs/a --timeout 2h && batchreg export runs/a results.parquet
    """
    seconds = None if timeout is None else to_seconds(timeout, "--timeout", allow_zero=True)
    try:
        status = jobs.wait(seconds)
    except TimeoutError as error:
        _show_status(jobs.status(), as_json)
        raise RegistryError(str(error).splitlines()[0]) from None
    _show_status(status, as_json)
    if status.failed or status.lost:
        sys.exit(1)


@click.command()
@selection
@json_flag
def status(jobs: "Selection", as_json: bool) -> None:
    """Show where things stand.

    For each map: the counts, the rate and the time left, the commonest failure, and why anything is lost or queued.

    \b
    Example:
      batchreg status runs/a --map fit
    """
    _show_status(jobs.status(), as_json)


def _show_status(status: "Status", as_json: bool) -> None:
    show_json(status._counts) if as_json else show(status)


@click.command()
@selection
@json_flag
def cancel(jobs: "Selection", as_json: bool) -> None:
    """Stop queued and running jobs. Results stay.

    \b
    Example:
      batchreg cancel runs/a --where "n > 1000"
    """
    from registry.dispatch import submitting

    jobs._store.check_writable("cancel")
    count = submitting.cancel(jobs._store, jobs._ids)
    show_outcome(f"Cancelled {show_count(count, 'job')}.", {"cancelled": count}, as_json)


@click.command()
@selection
@_yes_flag
@json_flag
def reset(jobs: "Selection", yes: bool, as_json: bool) -> None:
    """Make jobs new again, and destroy their results.

    \b
    Example:
      batchreg reset runs/a --where "method = 'lasso'"
    """
    _destroy(jobs, "reset", "reset", yes, as_json)


@click.command()
@selection
@_yes_flag
@json_flag
def remove(jobs: "Selection", yes: bool, as_json: bool) -> None:
    """Take jobs and their results out of the registry.

    \b
    Example:
      batchreg remove runs/a --map pilot --yes
    """
    _destroy(jobs, "remove", "removed", yes, as_json)


def _destroy(selected: "Selection", verb: str, past: str, yes: bool, as_json: bool) -> None:
    jobs = selected._as_jobs()  # fixed now, so that jobs added while the question stands are spared
    jobs._store.check_writable(f"{verb} jobs")
    status = jobs.status()
    count, results = show_count(status.total, "job"), show_count(status.done, "result")
    if status.total and not yes:
        active = status.queued + status.running
        stopping = f", and stop {active:,} that are queued or running" if active else ""
        print(f"This will {verb} {count} and destroy {results}{stopping}. Go on? [y/N] ", end="", file=sys.stderr)
        sys.stderr.flush()
        answer = sys.stdin.readline() if sys.stdin else ""
        if not (answer and sys.stdin.isatty()):
            say("")
        if answer.strip().lower() not in ("y", "yes"):
            say("Nothing was changed." + ("" if answer else " Pass --yes to go on without being asked."))
            sys.exit(1)
    getattr(jobs, verb)()
    sentence = f"{past.capitalize()} {count}, and destroyed {results}."
    show_outcome(sentence, {past: status.total, "destroyed": status.done}, as_json)


COMMANDS = (submit, wait, status, cancel, reset, remove)
