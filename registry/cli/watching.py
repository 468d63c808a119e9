"""batchreg status, once or until the work ends."""

import os
import re
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import click

from registry.base.terminal import cut_to_width, printable
from registry.cli.options import json_flag, selection
from registry.cli.output import show, show_json, show_status

if TYPE_CHECKING:
    from registry.api.selection import Selection
    from registry.display.live import Look
    from registry.display.status import Overview


@click.command()
@selection
@click.option("--watch", is_flag=True, help="Keep showing it until the work ends. It only looks.")
@json_flag
def status(jobs: "Selection", watch: bool, as_json: bool) -> None:
    """Show where things stand.

    For each map: the counts, the rate and the time left, the commonest failure and warnings, and why anything is
    lost or queued. --watch adds the workers and the longest-running calls.

    \b
    Example:
      batchreg status runs/a --map fit
      batchreg status runs/a --watch
    """
    if not watch:
        return show_status(jobs.status(), as_json)
    if as_json:
        _print_json_changes(look.overview for look in looks_at(jobs))
    elif sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        _redraw(jobs)
    else:
        _print_changes(look.overview for look in looks_at(jobs))


def looks_at(jobs: "Selection") -> Iterator["Look"]:
    from registry.display.live import Look, looks

    def look(eager: bool) -> Look:
        observation = jobs._driver.look(jobs._ids, eager=eager)
        return Look(observation, jobs._overview(observation))

    return looks(look)


def _redraw(jobs: "Selection") -> None:
    """Over the last drawing, and not on the alternate screen, so that the final one stays."""
    from registry.display.live import Screen

    screen, drawn = Screen(jobs._store.files), 0
    for look in looks_at(jobs):
        width, height = shutil.get_terminal_size()
        # A line that wrapped, or a screen that scrolled, would spoil the way back up.
        lines = [cut_to_width(line, width - 1) for line in screen.lines(look, width - 1, height - 1)]
        back = f"\x1b[{drawn}A\r" if drawn else ""
        print(back + "".join(f"{line}\x1b[K\n" for line in lines) + "\x1b[J", end="", flush=True)
        drawn = len(lines)


def _print_changes(overviews: Iterable["Overview"]) -> None:
    from registry.display.status import Status

    last: dict[str, str] = {}
    told: set[str] = set()
    for overview in overviews:
        # How many jobs a stage waits for is no news, after the line of the map above it.
        now = {
            map_.name: re.sub(r"^waits for [\d,]+ jobs? .*", "waits for the jobs above it", map_.in_words())
            for map_ in overview.maps
        }
        news = [f"{name}: {counts}" for name, counts in now.items() if last.get(name) != counts]
        # These begin with a count or an age, which is no news.
        topics = {line.partition(": ")[2]: line for line in overview.hindrances()}
        news += [line for topic, line in topics.items() if topic not in told]
        for line in news:
            print(f"{time.strftime('%H:%M:%S')} {printable(line)}", flush=True)
        last, told = now, set(topics)
    show(Status(overview))


def _print_json_changes(overviews: Iterable["Overview"]) -> None:
    last = None
    for overview in overviews:
        if overview.counts != last:
            show_json(overview.counts)
            sys.stdout.flush()
        last = overview.counts


COMMANDS = (status,)
