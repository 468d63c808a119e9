"""What every comparison of sources gives."""

from typing import NamedTuple

from registry.store.format.ids import IdSet


class Change(NamedTuple):
    what: str  # as in "the file 'a.csv'"
    jobs: IdSet  # that it reaches
    is_forced: bool = False  # they run again whatever `on_change` is, since the pipeline itself made it
    is_known: bool = False  # an earlier `map` found it already, so jobs that are kept were kept through it
    is_edit: bool = False  # of what the script passes to `map`, so "rerun" holds for it even under run_once
