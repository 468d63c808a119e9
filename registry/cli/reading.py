"""batchreg query and export."""

from typing import TYPE_CHECKING

import click

from registry.base.units import show_count
from registry.cli.options import json_flag, partial_flag, selection
from registry.cli.output import say, show_table

if TYPE_CHECKING:
    from registry.api.selection import Selection

_by_option = click.option("--by", metavar="COLUMN", multiple=True, help="Group and sort by this column. Repeatable.")


@click.command()
@selection
@click.argument("sql", required=False)
@_by_option
@partial_flag
@json_flag
def query(jobs: "Selection", sql: str | None, by: tuple[str, ...], partial: bool, as_json: bool) -> None:
    """Wait for the jobs, and answer in SQL.

    SQL is a list of expressions over the results, or a full query on the tables `results` and `jobs`.
    Without it, every result is printed.

    \b
    Example:
      batchreg query runs/a "avg(result), count(*) AS k" --by n --json
      batchreg query runs/a "SELECT job_host, count(*) FROM jobs GROUP BY ALL"
    """
    from registry.query.as_text import BATCH_ROWS

    with (
        jobs._prepared(sql, by, None, partial) as (session, prepared),
        session.stream(prepared.sql, prepared.params, BATCH_ROWS) as reader,
    ):
        show_table(reader.schema, reader, as_json)


@click.command()
@selection
@click.argument("file")
@click.argument("sql", required=False)
@_by_option
@partial_flag
@click.option("--verbatim", is_flag=True, help="In CSV, don't escape text that a spreadsheet would run.")
def export(jobs: "Selection", file: str, sql: str | None, by: tuple[str, ...], partial: bool, verbatim: bool) -> None:
    """Write what `query` would print to a file.

    The ending of FILE chooses the format: .parquet, .csv or .jsonl.

    \b
    Example:
      batchreg export runs/a results.parquet
    """
    from registry.query.export import Exporter

    exporter = Exporter(file, verbatim=verbatim)
    with jobs._prepared(sql, by, None, partial) as (session, prepared):
        count = exporter.write(session, prepared)
    say(f"Wrote {show_count(count, 'row')} to {file}.")


COMMANDS = (query, export)
