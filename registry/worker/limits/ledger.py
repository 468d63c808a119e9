"""What the processes of one submit tell each other. It is a row of pages, each created only if absent.

A page holds every member's account, so a turn is one listing, one read and one write, however high the rate is.
No time is stored: a member is silent when its count of turns has stayed the same, by the reader's own clock.
"""

from collections.abc import Callable
from dataclasses import field, replace

from registry.base.errors import DamageError
from registry.base.immutable import immutable
from registry.store.format import layout
from registry.store.format.documents import build, document, read_document
from registry.store.storage.files import Files, random_name

_PAGES_KEPT = 32


@immutable
class Account:
    """The fields are the format: see docs/format.md."""

    turns: int = 0
    is_active: bool = False  # it has work, and so a share of each rate
    spent: dict[str, float] = field(default_factory=dict)
    paying: dict[str, int] = field(default_factory=dict)  # how many tries reported each name
    reserved: dict[str, float] = field(default_factory=dict)  # of each total, what it may spend beyond `spent`
    is_probing: bool = False  # it has the one call that runs alone, until a cost is known
    pauses: int = 0  # how many it has asked for
    pause_seconds: float = 0.0  # of the last


@immutable
class Page:
    accounts: dict[str, Account] = field(default_factory=dict)
    token: str = ""


class Ledger:
    def __init__(self, files: Files, key: str) -> None:
        self._files, self._folder = files, f"{layout.run(key)}/limits"
        self._number, self._page = -1, Page()
        files.make_folder(self._folder)

    def update(self, decide: Callable[[dict[str, Account]], dict[str, Account]]) -> dict[str, Account]:
        """`decide` is asked again if another member writes first."""
        while True:
            numbers = sorted(int(name) for name in self._files.list(self._folder) if name.isdigit())
            latest = max([self._number, *numbers])
            try:
                if latest > self._number:
                    self._page = build(Page, read_document(self._files, self._path(latest)))
            except FileNotFoundError:
                continue
            except DamageError:  # each member writes its whole account at each turn, so the next page mends it
                pass
            page = replace(self._page, accounts=decide(self._page.accounts), token=random_name())
            self._number = latest
            if self._files.create(self._path(latest + 1), document(page), lasting=False):
                self._number, self._page = latest + 1, page
                for number in numbers[:-_PAGES_KEPT][:2]:
                    self._files.delete(self._path(number))
                return page.accounts

    def _path(self, number: int) -> str:
        return f"{self._folder}/{number:09}"
