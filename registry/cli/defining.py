"""batchreg map."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

import click

from registry.base.units import show_count
from registry.cli.options import existing, json_flag
from registry.cli.output import show_outcome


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
    help="What to do with results that other code made.",
)
@click.option("--track", metavar="NAME", multiple=True, help="An argument or const that holds a path. Repeatable.")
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
    from registry.cli.functions import load_function
    from registry.define.mapping import MapCall

    if (parameters is None) == (select is None):
        raise click.UsageError("Give either the file PARAMETERS or --select.")
    shared = _constants(const)
    table = parameters or existing(registry).select(select)
    with redirect_stdout(sys.stderr):  # what the user's module prints is no data of ours
        seeding = (seed, list(seed_by) or None)
        call = MapCall(load_function(function), [table], shared, name, seeding, on_change, track=track)
    reg = Registry(registry)  # only now, so that a mistake above leaves nothing behind
    before = reg._store.log.read().jobs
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


COMMANDS = (map_,)
