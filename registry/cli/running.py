"""batchreg submit, wait, work, cancel, reset and remove."""

import sys
from typing import TYPE_CHECKING, Any

import click

from registry.base.errors import RegistryError
from registry.base.units import show_count, to_seconds
from registry.cli.options import Handler, backend_option, existing, json_flag, resource_options, selection
from registry.cli.output import say, show, show_json, show_outcome, show_status
from registry.dispatch.submit.options import OPTIONS

if TYPE_CHECKING:
    from registry.api.selection import Selection

_NOTHING_TO_SUBMIT = "There is nothing to submit."

_yes_flag = click.option("--yes", "-y", is_flag=True, help="Don't ask.")


def _limits(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any] | None:
    limits: dict[str, Any] = {}
    for name, _, limit in (pair.partition("=") for pair in pairs):
        if not limit or name in limits:
            raise click.BadParameter("it takes NAME=LIMIT, once for each name, as in calls=500/min or dollars=50.")
        try:
            limits[name] = float(limit)
        except ValueError:
            limits[name] = limit
    return limits or None


def submit_options(command: Handler) -> Handler:
    """A flag for each option of `submit`. The command gets them by their names in Python."""
    for option in reversed(OPTIONS):
        flag = "--" + option.name.replace("_", "-")
        if option.name == "backend":
            command = backend_option(command)
        elif option.name == "resources":
            command = resource_options(command)
        elif option.name == "unattended":  # the settings may turn it on
            command = click.option(f"{flag}/--no-{flag[2:]}", default=None, help=option.help)(command)
        elif option.name == "limits":
            settings: dict[str, Any] = {"metavar": option.metavar, "help": option.help, "callback": _limits}
            command = click.option("--limit", "--limits", "limits", multiple=True, **settings)(command)
        elif not option.metavar:
            command = click.option(flag, is_flag=True, help=option.help)(command)
        else:
            kind = {"N": int, "X": float}.get(option.metavar, str)
            command = click.option(flag, metavar=option.metavar, type=kind, help=option.help)(command)
    return command


@click.command()
@selection
@submit_options
@click.option("--dry-run", is_flag=True, help="Print the job script, and submit nothing.")
@json_flag
def submit(jobs: "Selection", dry_run: bool, as_json: bool, **options: Any) -> None:
    """Start the jobs that are not done, queued or running.

    It returns at once, and the workers go on. What is not given here comes from batchreg.toml.

    \b
    Example:
      batchreg submit runs/a --backend slurm --chunks 300 --walltime 2h --memory 4GB
    """
    if dry_run:
        return _show_script(jobs, options, as_json)
    handed, added = jobs._submit(options)
    sentences, data = [], {"submitted": len(handed)}
    if handed:
        sentences.append(f"Submitted {show_count(len(handed), 'job')}.")
    if added:
        sentences.append(f"Added {show_count(added, 'worker')} to the running jobs.")
        data["added_workers"] = added
    show_outcome(" ".join(sentences) or _NOTHING_TO_SUBMIT, data, as_json)


def _show_script(jobs: "Selection", options: dict[str, Any], as_json: bool) -> None:
    from registry.base.config import load_config
    from registry.dispatch.submit import submitting
    from registry.dispatch.submit.request import make_request

    config = load_config()
    script = submitting.submit_script(jobs._store, jobs._driver.watch, config, jobs._ids, make_request(config, options))
    if as_json:
        show_json({"script": script})
    elif script:
        show(script.rstrip("\n"))
    else:
        say(_NOTHING_TO_SUBMIT if script is None else "This backend has no job script to show.")


@click.command()
@selection
@click.option("--timeout", metavar="DURATION", help="Give up waiting after this long. The jobs continue.")
@json_flag
def wait(jobs: "Selection", timeout: str | None, as_json: bool) -> None:
    """Wait for the jobs, and replace lost workers.

    The exit code is 1 if a job is failed or lost, if a stage can't go on, or if the time ran out.

    \b
    Example:
      batchreg wait runs/a --timeout 2h && batchreg export runs/a results.parquet
    """
    seconds = None if timeout is None else to_seconds(timeout, "--timeout", allow_zero=True)
    try:
        status = jobs.wait(seconds)
    except TimeoutError as error:
        show_status(jobs.status(), as_json)
        raise RegistryError(str(error).splitlines()[0]) from None
    show_status(status, as_json)
    if status.failed or status.lost or status.waiting:
        sys.exit(1)


@click.command()
@click.argument("registry")
@click.option("--processes", metavar="N", type=int, help="Calls side by side. By default, one for each usable core.")
def work(registry: str, processes: int | None) -> None:
    """Make this machine a worker, until nothing is left.

    It runs whatever is submitted, beside the submission's own workers, and stays in the foreground. Put it into the job
    script of any scheduler. Ctrl-C gives its jobs back.

    \b
    Example:
      batchreg work runs/a --processes 16
    """
    from registry.supervise import manual

    reg = existing(registry)
    reg._store.check_writable("work")
    manual.work(reg._driver, processes, say)


@click.command()
@selection
@json_flag
def cancel(jobs: "Selection", as_json: bool) -> None:
    """Stop queued and running jobs. Results stay.

    \b
    Example:
      batchreg cancel runs/a --where "n > 1000"
    """
    count = jobs._cancel()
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
    snapshot = jobs._driver.look(jobs._ids).snapshot
    ids = jobs._with_aside(snapshot.state)  # more than `status` counts, where a stage is stale
    total, done = len(ids), len(ids & snapshot.done)
    count, results = show_count(total, "job"), show_count(done, "result")
    if total and not yes:
        active = len(ids & snapshot.pending)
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
    show_outcome(sentence, {past: total, "destroyed": done}, as_json)


COMMANDS = (submit, wait, work, cancel, reset, remove)
