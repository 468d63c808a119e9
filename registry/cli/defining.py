"""batchreg map and rename."""

import importlib
import importlib.util
import json
import os
import re
import sys
import traceback
from contextlib import redirect_stdout
from types import ModuleType
from typing import Any

import click

from registry.base.errors import RegistryError, suggest
from registry.base.units import show_count
from registry.cli.options import existing, json_flag
from registry.cli.output import show_outcome
from registry.freezing.describe.origins import is_user_file


def load_function(reference: str) -> Any:
    home, _, name = reference.rpartition(":")
    if not home or not name:
        raise ValueError(f"Name the function as FILE.py:NAME or MODULE:NAME, such as model.py:fit, not {reference!r}.")
    found: Any = _load(home)
    for step in name.split("."):
        if not hasattr(found, step):
            choices = [key for key, value in vars(found).items() if callable(value) and not key.startswith("_")]
            raise ValueError(f"{home} has no function {name!r}. {suggest(step, choices)}")
        found = getattr(found, step)
    if not callable(found):
        raise TypeError(f"{reference} is of type {type(found).__name__}, and can't be called. Name a function.")
    return found


def _load(home: str) -> ModuleType:
    is_file = home.endswith(".py") or os.sep in home
    folder = os.path.dirname(os.path.abspath(home)) if is_file else os.getcwd()
    if is_file and not (os.path.isfile(home) and home.endswith(".py")):
        near = [name for name in os.listdir(folder) if name.endswith(".py")] if os.path.isdir(folder) else []
        hint = suggest(os.path.basename(home), near) if near else "Check the path."
        raise ValueError(f"There is no Python file {home}. {hint}")
    sys.path.insert(0, folder)  # as for a script, so that it can import its neighbours
    try:
        return _import_file(os.path.abspath(home)) if is_file else importlib.import_module(home)
    except (Exception, SystemExit) as error:
        if not is_file and isinstance(error, ModuleNotFoundError) and f"{home}.".startswith(f"{error.name}."):
            raise ValueError(f"There is no module {home!r}. For a file, write FILE.py:NAME.") from None
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename[0] != "<"]
        places = [f" at {frame.filename}:{frame.lineno}" for frame in frames if is_user_file(frame.filename)]
        advice = 'Put its script part under `if __name__ == "__main__":`.' if isinstance(error, SystemExit) else ""
        problem = f"{type(error).__name__}{''.join(places[-1:])}: {error}"
        raise RegistryError(f"{home} can't be imported. {problem}\n{advice}".strip()) from None


def _import_file(path: str) -> ModuleType:
    """Under its own name if that is free, so that the map is the same as one made by a script that imports it."""
    name = os.path.basename(path).removesuffix(".py")
    if name.isidentifier() and name not in sys.modules and name not in sys.stdlib_module_names:
        known = importlib.util.find_spec(name)
        if known and known.origin == path:
            return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location("mapped_" + re.sub(r"\W", "_", name), path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@click.command("map")
@click.argument("registry")
@click.argument("function")
@click.argument("parameters", type=click.Path(exists=True, dir_okay=False), required=False)
@click.option("--select", metavar="SQL", help="In place of PARAMETERS: a query over other maps, which makes a stage.")
@click.option("--name", metavar="NAME", help="The map's name, if not the function's.")
@click.option("--const", metavar="KEY=VALUE", multiple=True, help="An argument for every call: JSON, or else text.")
@click.option("--seed", metavar="N", type=int, help="Give each job its own repeatable random streams.")
@click.option("--seed-by", metavar="COLUMN", multiple=True, help="Seed by this argument only. Repeatable.")
@click.option(
    "--on-change",
    type=click.Choice(["error", "keep", "rerun"]),
    default="error",
    help="What to do with results whose sources have changed.",
)
@click.option("--track", metavar="NAME", multiple=True, help="An argument or const that holds a path. Repeatable.")
@click.option("--ignore", metavar="NAME", multiple=True, help="A library, $VARIABLE, path or column that is no source.")
@json_flag
def map_(
    registry: str,
    function: str,
    parameters: str | None,
    select: str | None,
    name: str | None,
    const: tuple[str, ...],
    seed: int | None,
    seed_by: tuple[str, ...],
    on_change: str,
    track: tuple[str, ...],
    ignore: tuple[str, ...],
    as_json: bool,
) -> None:
    """Define a job for each row of a parameter file or a query.

    FUNCTION is FILE.py:NAME or MODULE:NAME. PARAMETERS is a CSV, TSV, JSON Lines or Parquet file, whose columns are
    the function's arguments. Rows that the map already has are not added again. This creates REGISTRY if need be.

    \b
    Example:
      batchreg map runs/a model.py:fit params.csv --seed 1 --const tolerance=1e-6
      batchreg map runs/a model.py:check --select "SELECT gene, model FROM fit WHERE p < 0.01"
    """
    from registry.api.registry import Registry
    from registry.define.mapping import MapCall

    if (parameters is None) == (select is None):
        raise click.UsageError("Give either the file PARAMETERS or --select.")
    shared = _constants(const)
    table = parameters or existing(registry).select(select)
    with redirect_stdout(sys.stderr):  # what the user's module prints is no data of ours
        seeding = (seed, list(seed_by) or None)
        call = MapCall(load_function(function), [table], shared, name, seeding, on_change, track=track, ignore=ignore)
    reg = Registry(registry)  # only now, so that a mistake above leaves nothing behind
    before = reg._store.log.read().all_jobs
    mapped = reg._define(call)
    state = reg._store.log.read()
    if select:
        above = state.stages[call.name].recipe.above
        sentence = f"Mapped {call.name!r} as a stage. Its rows come from {', '.join(map(repr, above)) or 'its query'}."
        return show_outcome(sentence, {"map": call.name, "above": above}, as_json)
    jobs = mapped._ids_in(state)
    added = len(jobs - before)
    sentence = f"Mapped {call.name!r} over {show_count(len(jobs), 'row')}, and added {show_count(added, 'job')}."
    show_outcome(sentence, {"map": call.name, "jobs": len(jobs), "added": added}, as_json)


def _constants(pairs: tuple[str, ...]) -> dict[str, Any]:
    constants: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not key or not equals or key in constants:
            raise ValueError(f"--const takes KEY=VALUE, once for each key, not {pair!r}.")
        try:
            constants[key] = json.loads(text)
        except ValueError:
            constants[key] = text
    return constants


@click.command()
@click.argument("registry")
@click.argument("name")
@click.argument("to", metavar="[NEW_NAME]", required=False)
@click.option("--argument", "pairs", metavar="OLD=NEW", multiple=True, help="Rename an argument. Repeatable.")
@json_flag
def rename(registry: str, name: str, to: str | None, pairs: tuple[str, ...], as_json: bool) -> None:
    """Rename a map, its arguments or both.

    No job is run again, and no seed moves.

    \b
    Example:
      batchreg rename runs/a simulate coverage --argument n=size
    """
    arguments = {old: new for old, _, new in (pair.partition("=") for pair in pairs)}
    if len(arguments) < len(pairs) or not all(all(pair) for pair in arguments.items()):
        raise ValueError("--argument takes OLD=NEW, once for each old name.")
    is_done = existing(registry)._rename(name, to, arguments)
    sentence = f"Renamed {name!r}." if is_done else f"Nothing to do: that is done already, or there is no map {name!r}."
    show_outcome(sentence, {"renamed": is_done}, as_json)


COMMANDS = (map_, rename)
