"""A chunk's history is a row of immutable steps. Whoever creates the next one decides what came of the last."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

from registry.store import layout
from registry.store.buffer import Buffer
from registry.store.documents import build, document, read_document
from registry.store.files import Files, random_name
from registry.store.ids import NO_IDS, IdSet
from registry.store.model import Piece, Share, Submission

OPEN, HELD, SEALED = "open", "held", "sealed"


@dataclass(frozen=True)
class Step:
    """Each step repeats all that still matters, so a reader needs only the last."""

    chunk: int
    number: int = -1  # the chunk as planned has no file
    state: str = OPEN
    jobs: IdSet = NO_IDS  # not yet run, as of this step
    pieces: tuple[Piece, ...] = ()  # what counts of the earlier attempts
    spent: IdSet = NO_IDS  # may have started under run_once, and have no record
    crashes: dict[int, int] = field(default_factory=dict)  # by job
    barren: int = 0  # attempts in a row that died with nothing to show
    advances: int = 0
    rungs: dict[str, int] = field(default_factory=dict)  # the least that a worker must have
    attempts: tuple[dict[str, Any], ...] = ()  # for the report
    worker: str = ""
    process: dict[str, Any] = field(default_factory=dict)
    time: float = 0.0
    token: str = ""

    @property
    def is_suspect(self) -> bool:
        """Whether one of its calls may be killing whole workers."""
        return self.barren >= 2


class Steps:
    def __init__(self, files: Files, submission: Submission) -> None:
        self._files = files
        self._submission = submission

    def read(self, chunk: int, number: int) -> Step:
        return build(Step, read_document(self._files, layout.step(self._submission.id, chunk, number)))

    def buffer(self, step: Step) -> Buffer:
        return Buffer(layout.buffer(self._submission.id, step.chunk, step.number))

    def take(self, step: Step) -> Step | None:
        """Publish `step` as the successor of the step that it was made from. None if another got there first."""
        step = replace(step, number=step.number + 1, time=time.time(), token=random_name())
        path = layout.step(self._submission.id, step.chunk, step.number)
        if step.state == OPEN:
            self._files.create(layout.reopened_hint(self._submission.id, step.chunk, step.number), b"open\n")
        # A claim guards nothing until its first flush or its successor, and both of those sync the folder.
        return step if self._files.create(path, document(step), lasting=step.state != HELD) else None

    def listing(self) -> tuple[dict[int, int], list[int]]:
        """The latest step of each chunk that has one, and the chunks that look free."""
        folder = layout.chunks(self._submission.id)
        names = self._files.list(folder)
        latest, paths = layout.parse_chunks(names)[0], {f"{folder}/{name}" for name in names}
        return latest, [
            chunk
            for chunk in range(self._submission.chunks)
            if chunk not in latest or layout.reopened_hint(self._submission.id, chunk, latest[chunk]) in paths
        ]

    def fenced(self, step: Step, *, is_dead: bool, cause: str) -> Step:
        """A held step as it stands if its worker is taken for lost: only what it has flushed by now counts."""
        buffer = self.buffer(step).caught_up(self._files)
        piece = buffer.piece
        jobs = step.jobs - piece.jobs if piece else step.jobs
        suspect = buffer.calling if buffer.calling is not None and buffer.calling in jobs else None
        spent, crashes = IdSet(), dict(step.crashes)
        barren = step.barren if piece and step.is_suspect else 0 if piece else step.barren
        if self._submission.options.run_once:
            spent = buffer.called & jobs if is_dead else jobs
        elif cause in ("preempted", "walltime"):  # no call is to blame
            suspect = None
        elif suspect is not None:
            crashes[suspect] = crashes.get(suspect, 0) + 1
        elif not piece:
            barren += 1
        attempt = {"worker": step.worker, "start": step.time, "end": piece.ended if piece else step.time, "why": cause}
        return replace(
            step,
            state=OPEN if jobs - spent else SEALED,
            jobs=jobs - spent,
            pieces=(*step.pieces, piece) if piece else step.pieces,
            spent=step.spent | spent,
            crashes=crashes,
            barren=barren,
            advances=step.advances + (suspect is not None),
            attempts=(*step.attempts, attempt),
        )

    def share_of(self, chunk: int) -> tuple[Share, int]:
        """The share that a chunk belongs to, and its number there."""
        for share in self._submission.shares:
            if chunk < share.chunks:
                break
            chunk -= share.chunks
        return share, chunk

    def planned(self, chunk: int) -> Step:
        share, number = self.share_of(chunk)
        if share.file is None:
            start, stop = (n * share.size or n * len(share.jobs) // share.chunks for n in (number, number + 1))
            return Step(chunk, jobs=share.jobs.slice(start, stop))
        from registry.store.arguments import ArgumentReader

        ids = ArgumentReader(self._files).listed(share.file, share.bounds[number], share.bounds[number + 1])
        return Step(chunk, jobs=IdSet.from_arrow(ids))
