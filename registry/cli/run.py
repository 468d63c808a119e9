"""batchreg run."""

import os
import sys
from collections.abc import Iterator
from typing import Any, Literal

import click

from registry.base.errors import ChangedError
from registry.cli import defining
from registry.cli.options import json_flag
from registry.cli.output import show, show_json, show_status
from registry.cli.running import submit_options

_FROM_MAP = ("name", "seed", "track", "on_change", "ignore")


@click.command()
@click.argument("registry")
@click.argument("template")
@click.argument("parameters", type=click.Path(exists=True, dir_okay=False), required=False)
@click.option("--shell", is_flag=True, help="Run the template with bash, for pipes and redirection.")
@click.option("--parse", type=click.Choice(["json"]), help="Read what the program prints, so that it gives columns.")
@click.option("-0", "--null", is_flag=True, help="The inputs end with NUL, as from `find -print0`.")
@click.option("-j", "--jobs", "at_once", metavar="N", type=int, help="Another name for --workers.")
@click.option("--no-wait", is_flag=True, help="Return once the jobs are submitted.")
@submit_options
@click.option("--dry-run", is_flag=True, help="Define the jobs, print the job script, and submit nothing.")
@json_flag
def run(
    registry: str,
    template: str,
    parameters: str | None,
    shell: bool,
    parse: Literal["json"] | None,
    null: bool,
    at_once: int | None,
    no_wait: bool,
    dry_run: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Run a program for each input, and wait.

    The inputs are the lines of stdin, or the rows of a parameter file. In TEMPLATE, {} is the line and {name} is a
    column. A job's result is what the program printed. Jobs that are done are not run again. The exit code is 1 if a
    job is failed or lost.

    \b
    Example:
      batchreg run runs/a 'tool {}' --track input    # reads the paths from stdin
      batchreg run runs/b 'sim --n {n} --rate {rate}' params.csv --backend slurm --parse json
    """
    from registry.adapters.command import command
    from registry.api.registry import Registry
    from registry.base.config import load_config
    from registry.define.mapping import MapCall
    from registry.dispatch.submit import submitting
    from registry.dispatch.submit.request import make_request

    name, seed, track, on_change, ignore = (options.pop(key) for key in _FROM_MAP)
    if at_once is not None:
        if options["workers"] is not None or at_once < 1:
            raise click.UsageError("-j takes a number of workers from 1, in place of --workers.")
        options["workers"] = at_once
    function, config = command(template, shell=shell, parse=parse), load_config()
    request = make_request(config, options)
    if parameters and null:
        raise ValueError("-0 is for inputs on stdin, so it can't go with a parameter file.")
    rows = parameters or _inputs(function, null)
    call = MapCall(function, [rows], None, name, (seed, None), on_change, track=track, ignore=ignore)
    reg = Registry(registry)  # only now, so that a mistake above leaves nothing behind
    try:
        jobs = reg._define(call)
    except ChangedError as error:
        what = "the template, its program, --shell or --parse"
        raise ChangedError(str(error).replace(f"function {function.__name__}", what)) from None
    if dry_run:
        script = submitting.submit_script(jobs._store, jobs._driver.watch, config, jobs._ids, request)
        if as_json:
            show_json({"script": script})
        else:
            show((script or "").rstrip("\n"))
        return
    jobs._submit(options)
    status = jobs.status() if no_wait else jobs.wait()
    show_status(status, as_json)
    if not no_wait and (status.failed or status.lost):
        sys.exit(1)


run.params[3:3] = [option for option in defining.map_.params if option.name in _FROM_MAP]  # after the arguments


def _inputs(function: Any, null: bool) -> Iterator[str]:
    if len(names := function.argument_names) != 1:
        problem = f"has the placeholders {names}, so it needs a parameter file" if names else "has no {} for the input"
        raise ValueError(f"The template {problem}.")
    if sys.stdin is None or sys.stdin.isatty():
        raise ValueError("There are no inputs. Pipe them in, one on each line, or name a parameter file.")
    return (os.fsdecode(item) for item in (_ending_with_null() if null else _lines()) if item)


def _lines() -> Iterator[bytes]:
    for line in sys.stdin.buffer:
        if b"\0" in line:
            raise ValueError("The input holds a NUL character. If that is what separates the inputs, pass -0.")
        yield line.removesuffix(b"\n").removesuffix(b"\r")


def _ending_with_null() -> Iterator[bytes]:
    rest = b""
    while block := sys.stdin.buffer.read(1 << 16):
        *items, rest = (rest + block).split(b"\0")
        yield from items
    yield rest


COMMANDS = (run,)
