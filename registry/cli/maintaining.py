"""batchreg sync, clean, verify, copy and merge."""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from registry.base.units import to_seconds
from registry.cli.options import dry_run_flag, existing, json_flag
from registry.cli.output import show, show_json

if TYPE_CHECKING:
    from registry.maintain.summary import Summary


def _finish(summary: "Summary", as_json: bool) -> None:
    if as_json:
        show_json(asdict(summary))
    else:
        show(summary)
    if not summary.ok:
        sys.exit(1)


@click.command()
@click.argument("registry")
@dry_run_flag
@json_flag
def sync(registry: str, dry_run: bool, as_json: bool) -> None:
    """Merge finished work into a few large files.

    It deletes nothing: `clean` does.

    \b
    Example:
      batchreg sync runs/a
    """
    from registry.display.progress import byte_progress
    from registry.maintain.sync import sync

    _finish(sync(existing(registry)._store, byte_progress, dry_run=dry_run), as_json)


@click.command()
@click.argument("registry")
@click.option("--older-than", metavar="DURATION", default="1d", show_default=True, help="Spare what is younger.")
@click.option("--old-results", is_flag=True, help="Also destroy the results that are set aside.")
@dry_run_flag
@json_flag
def clean(registry: str, older_than: str, old_results: bool, dry_run: bool, as_json: bool) -> None:
    """Delete the files that nothing needs any more.

    \b
    Example:
      batchreg clean runs/a --older-than 2h --dry-run
    """
    from registry.display.progress import byte_progress
    from registry.maintain.clean import clean

    seconds = to_seconds(older_than, "--older-than", allow_zero=True)
    _finish(clean(existing(registry)._store, seconds, byte_progress, old_results=old_results, dry_run=dry_run), as_json)


@click.command()
@click.argument("registry")
@click.option("--repair", is_flag=True, help="Make the jobs of damaged files new.")
@dry_run_flag
@json_flag
def verify(registry: str, repair: bool, dry_run: bool, as_json: bool) -> None:
    """Check every file against its checksum.

    The exit code is 1 if there is damage left.

    \b
    Example:
      batchreg verify runs/a --repair
    """
    from registry.display.progress import byte_progress
    from registry.maintain.verify import verify
    from registry.store.store import Store

    # Not through Registry, which reads the log: that may be what is damaged.
    _finish(verify(Store(registry), byte_progress, repair=repair, dry_run=dry_run), as_json)


@click.command()
@click.argument("source")
@click.argument("dest")
@dry_run_flag
@json_flag
def copy(source: str, dest: str, dry_run: bool, as_json: bool) -> None:
    """Make or update a consistent copy.

    SOURCE may be running. A later call sends only what is new.

    \b
    Example:
      batchreg copy sftp://login.example.org/scratch/runs/a runs/a
    """
    from registry.display.progress import byte_progress
    from registry.maintain.copy import copy_to
    from registry.store.storage.locations import open_files

    _finish(copy_to(existing(source)._store, open_files(dest), byte_progress, dry_run=dry_run), as_json)


@click.command()
@click.argument("dest")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@dry_run_flag
@json_flag
def merge(dest: str, sources: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Add the jobs and results of other registries.

    Where both have a result, that of DEST is kept. The JSON is an array, with an object for each SOURCE.

    \b
    Example:
      batchreg merge runs/a runs/from-cluster-1 runs/from-cluster-2
    """
    from registry.base.config import load_config
    from registry.display.progress import byte_progress
    from registry.maintain.merge import merge
    from registry.store.store import Store

    store, config = existing(dest)._store, load_config()
    others = [Store(source, readonly=True) for source in sources]  # a mistyped one stops it before any is merged
    summaries = []
    for source, other in zip(sources, others, strict=True):
        summaries.append(merge(store, other, config, byte_progress, dry_run=dry_run))
        if not as_json:
            show(f"{source}: {summaries[-1]}")
    if as_json:
        show_json(list(map(asdict, summaries)))
    if not all(summary.ok for summary in summaries):
        sys.exit(1)


COMMANDS = (sync, clean, verify, copy, merge)
