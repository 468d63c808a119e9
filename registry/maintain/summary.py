"""What a maintenance call did."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from registry.base.errors import fit_to_show

# Given a verb and a number of bytes, it gives a function to report bytes to.
Progress = Callable[[str, int], AbstractContextManager[Callable[[int], object]]]


@dataclass(frozen=True, repr=False)
class Summary:
    text: str
    files: int = 0  # that were merged, deleted, checked or copied
    size: int = 0  # their bytes
    jobs: int = 0  # that were merged, or that the damage affects
    damaged: list[str] = field(default_factory=list)
    ok: bool = True  # no damage is left

    def __repr__(self) -> str:
        return fit_to_show(self.text)
