"""Arguments and options that several commands take, with the same meaning in each."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from registry.api.registry import Registry
    from registry.api.selection import Selection

Handler = Callable[..., None]

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dry_run_flag = click.option("--dry-run", is_flag=True, help="Say what would be done, and change nothing.")
partial_flag = click.option("--partial", is_flag=True, help="Don't wait: read the jobs that are done now.")
backend_option = click.option(
    "--backend", metavar="NAME", help="local, slurm, sge, lsf, pbs, torque, htcondor, ssh or joblib."
)

_RESOURCES: dict[str, dict[str, Any]] = {
    "walltime": {"metavar": "DURATION", "multiple": True, "help": "For each worker. Repeat it for a ladder."},
    "memory": {"metavar": "SIZE", "multiple": True, "help": "For each worker. Repeat it for a ladder."},
    "cpus": {"metavar": "N", "type": int, "help": "For each worker."},
    "gpus": {"metavar": "N", "type": int, "help": "For each worker."},
    "processes": {"metavar": "N", "type": int, "help": "Calls side by side in each worker."},
    "nodes": {"metavar": "N", "type": int, "help": "Workers in each Slurm job, one on each node."},
    "queue": {"metavar": "NAME", "help": "The scheduler's queue or partition."},
    "account": {"metavar": "NAME", "help": "The account to charge."},
    "setup": {"metavar": "LINE", "multiple": True, "help": "A shell line to run before a worker. Repeatable."},
    "extra": {"metavar": "FLAG", "multiple": True, "help": "A raw flag for the scheduler. Repeatable."},
}


def existing(location: str) -> "Registry":
    from registry.api.registry import Registry

    return Registry._existing(location)


def selection(command: Handler) -> Handler:
    """REGISTRY, --map and --where become the command's first argument: the jobs that they select."""

    @click.argument("registry")
    @click.option("--map", "map_name", metavar="NAME", help="Only the jobs of this map.")
    @click.option("--where", metavar="SQL", help="Only the jobs for which this holds in the jobs table.")
    @functools.wraps(command)
    def selecting(registry: str, map_name: str | None, where: str | None, **options: Any) -> None:
        reg = existing(registry)
        jobs: Selection = reg if map_name is None else reg[map_name]
        command(jobs if where is None else jobs.where(where), **options)

    return selecting


def resource_options(command: Handler) -> Handler:
    """An option for each resource. The command gets those that were given, as `resources`."""

    @functools.wraps(command)
    def gathering(*arguments: Any, **options: Any) -> None:
        given = {name: options.pop(name) for name in _RESOURCES}
        command(*arguments, resources={k: v for k, v in given.items() if v not in (None, ())}, **options)

    decorated: Handler = gathering
    for name, settings in reversed(_RESOURCES.items()):
        decorated = click.option(f"--{name}", **settings)(decorated)
    return decorated
