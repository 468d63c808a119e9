"""batchreg query and export."""

from typing import TYPE_CHECKING

import click

from registry.base.units import show_count
from registry.cli.options import json_flag, partial_flag, selection
from registry.cli.output import say, show_table

if TYPE_CHECKING:
    import pyarrow as pa

    from registry.api.selection import Selection

_by_option = click.option("--by", metavar="COLUMN", multiple=True, help="Group and sort by this column. Repeatable.")
_table_option = click.option(
    "--table",
    "tables",
    metavar="NAME=FILE",
    multiple=True,
    callback=lambda _context, _option, given: dict(map(_read_table, given)),
    help="A .csv, .tsv, .jsonl or .parquet file that SQL can read as the table NAME. Repeatable.",
)


def _read_table(given: str) -> tuple[str, "pa.Table"]:
    from registry.inputs.files.parameter_files import read_parameters
    from registry.query.given_tables import table_of_blocks

    name, _, file = given.partition("=")
    if not name or not file:
        raise click.BadParameter(f"give a name and a file, as in genes=genes.csv, not {given!r}")
    return name, table_of_blocks(read_parameters(file, (), keep_row_names=True))


@click.command()
@selection
@click.argument("sql", required=False)
@_by_option
@_table_option
@partial_flag
@json_flag
def query(
    jobs: "Selection", sql: str | None, by: tuple[str, ...], tables: dict[str, "pa.Table"], partial: bool, as_json: bool
) -> None:
    """Wait for the jobs, and answer in SQL.

    SQL is a list of expressions over the results, or a full query on the tables `results` and `jobs` and on
    each map by its name. Without it, every result is printed. Dots read into objects.

    \b
    Example:
      batchreg query runs/a "avg(result), count(*) AS k" --by n --json
      batchreg query runs/a "avg(metrics.val.acc)" --by cfg.optim.lr
      batchreg query runs/a "SELECT job_host, count(*) FROM jobs GROUP BY ALL"
    """
    from registry.query.as_text import BATCH_ROWS

    with (
        jobs._prepared(sql, by, None, partial, tables) as (session, prepared),
        session.stream(prepared.sql, prepared.params, BATCH_ROWS) as reader,
    ):
        show_table(reader.schema, reader, as_json)


@click.command()
@selection
@click.argument("file")
@click.argument("sql", required=False)
@_by_option
@_table_option
@partial_flag
@click.option("--verbatim", is_flag=True, help="In CSV, don't escape text that a spreadsheet would run.")
def export(
    jobs: "Selection",
    file: str,
    sql: str | None,
    by: tuple[str, ...],
    tables: dict[str, "pa.Table"],
    partial: bool,
    verbatim: bool,
) -> None:
    """Write what `query` would print to a file.

    The ending of FILE chooses the format: .parquet, .csv or .jsonl.

    \b
    Example:
      batchreg export runs/a results.parquet
    """
    from registry.query.export import Exporter

    exporter = Exporter(file, verbatim=verbatim)
    with jobs._prepared(sql, by, None, partial, tables) as (session, prepared):
        count = exporter.write(session, prepared)
    say(f"Wrote {show_count(count, 'row')} to {file}.")


COMMANDS = (query, export)
