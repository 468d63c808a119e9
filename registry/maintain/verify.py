"""`verify`: every file against its checksum."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from registry.base.errors import DamageError
from registry.base.units import show_bytes, show_count
from registry.dispatch.stopping import stop_workers
from registry.maintain.inventory import Holds, Item, distinct, inventory
from registry.maintain.summary import Progress, Summary
from registry.store.format import layout
from registry.store.format.commits import RepairCommit
from registry.store.format.documents import read_document
from registry.store.format.ids import IdSet
from registry.store.format.result_files import jobs_of
from registry.store.format.state import State
from registry.store.log import list_log
from registry.store.snapshot import Run, Snapshot
from registry.store.steps import Step, Steps
from registry.store.storage.files import Files, side_by_side
from registry.store.store import Store

BrokenSteps = dict[str, tuple[Steps, Step]]  # by path, with what stands in for each

_MOST_LINES = 200


def verify(store: Store, progress: Progress, *, repair: bool = False, dry_run: bool = False) -> Summary:
    files, mends = store.files, repair and not dry_run
    if mends:
        store.check_writable("repair")
    problems, log_files = _check_log(files)
    try:
        state = store.log.load()
    except DamageError:
        lines = [f"  {path} {problem}" for path, problem in problems.items()]
        advice = "The log can't be read past the damage. Restore those files from a copy of the registry."
        return Summary("\n".join(["Damaged:", *lines, advice]), log_files, damaged=list(problems), ok=False)
    snapshot, broken_steps = _snapshot_past_damage(files, state, problems)
    items = distinct(inventory(snapshot))
    size = sum(item.size for item in items.values())
    with progress("verify", size) as advance:
        found = side_by_side(
            lambda item: _problem(files, item.path, partial(_read, files, item, advance)), items.values(), 8
        )
    problems |= {path: problem for path, problem in zip(items, found, strict=True) if problem}
    if problems:
        # What a sync and a clean have replaced meanwhile is no loss.
        snapshot = _snapshot_past_damage(files, store.log.load(), {})[0]
        needed = {item.path for item in inventory(snapshot)}
        problems = {path: problem for path, problem in problems.items() if path in needed or path not in items}
    cut_off = _past_damaged_frames(snapshot)
    problems |= {item.path: "is damaged after its sound frames" for item in cut_off if item.path not in problems}
    checked = f"Checked {show_count(len(items) + log_files, 'file')} ({show_bytes(size)})"
    if not problems:
        return Summary(f"{checked}: all are sound.", len(items) + log_files, size)
    hit = _hit(snapshot, problems, broken_steps)
    if mends:
        _repair(store, problems, broken_steps)
    text = "\n".join([f"{checked}: {len(problems):,} damaged.", *_lines(problems, hit), *_advice(hit, repair, mends)])
    jobs = len(IdSet.union(item.jobs for item in hit))
    is_sound = mends and not any(item.holds == Holds.ARGUMENTS for item in hit)
    return Summary(text, len(items) + log_files, size, jobs, list(problems), is_sound)


def _past_damaged_frames(snapshot: Snapshot) -> list[Item]:
    """The jobs whose outcomes may lie behind damage in a buffer. The frames before it count all the same."""
    return [
        Item(buffer.path, Holds.RESULTS, jobs)
        for run in snapshot.runs.values()
        for chunk, buffer in run.buffers.items()
        if buffer.is_damaged and (jobs := run.steps[chunk].jobs & run.unrecorded)
    ]


def _hit(snapshot: Snapshot, problems: dict[str, str], broken_steps: BrokenSteps) -> list[Item]:
    cut_off = _past_damaged_frames(snapshot)
    buffers = {item.path for item in cut_off}
    hit = [item for item in inventory(snapshot) if item.path in problems and item.path not in buffers]
    return [*hit, *cut_off, *(Item(path, Holds.RESULTS, step.jobs) for path, (_, step) in broken_steps.items())]


def _read(files: Files, item: Item, advance: Callable[[int], object]) -> None:
    for block in item.blocks(files):
        advance(len(block) if item.ref else 0)


def _problem(files: Files, path: str, read: Callable[[], object]) -> str:
    """Only damage is a problem. An I/O error rises, since it says nothing about the file."""
    try:
        with files.needed(path):
            read()
    except DamageError as error:
        return error.problem
    return ""


def _check_log(files: Files) -> tuple[dict[str, str], int]:
    listing = list_log(files)
    paths = [*map(layout.commit, range(1, listing.last + 1)), *listing.checkpoints.values()]
    given_up = set()

    def read(path: str) -> None:
        body = read_document(files, path)
        if body.get("kind") == "repair":
            given_up.update(body["files"])

    found = zip(paths, side_by_side(lambda path: _problem(files, path, partial(read, path)), paths), strict=True)
    was_cleaned = {(path, "is missing") for path in listing.checkpoints.values()}
    problems = {path: text for path, text in found if text and path not in given_up and (path, text) not in was_cleaned}
    return problems, len(paths)


def _snapshot_past_damage(files: Files, state: State, problems: dict[str, str]) -> tuple[Snapshot, BrokenSteps]:
    """A chunk whose last step can't be read counts as not begun."""
    runs, broken = {}, {}
    for key, submission in state.submissions.items():
        steps, known, unreadable = Steps(files, submission), {}, {}
        for chunk, number in steps.listing().latest.items():
            try:
                known[chunk] = steps.read(chunk, number)
            except DamageError:
                unreadable[layout.step(key, chunk, number)] = replace(steps.widest(chunk), number=number)
            except FileNotFoundError:  # closed and cleaned since
                pass
        elsewhere = IdSet.union(map(_jobs_of_chunk, known.values())) if unreadable else IdSet()
        for path, step in unreadable.items():
            problems[path] = "does not match its checksum"
            known[step.chunk] = step
            broken[path] = (steps, replace(step, jobs=(step.jobs & submission.owned) - elsewhere))
        runs[key] = Run(submission, known).refreshed(files, submission)
    return Snapshot(state, runs), broken


def _jobs_of_chunk(step: Step) -> IdSet:
    return IdSet.union([step.jobs, step.maybe_started, jobs_of(step.result_files)])


def _repair(store: Store, problems: dict[str, str], broken_steps: BrokenSteps) -> None:
    store.forget_runs()
    for steps, step in broken_steps.values():
        steps.take(replace(step, jobs=IdSet()))

    def decide(snapshot: Snapshot) -> tuple[RepairCommit, IdSet]:
        hit = _hit(snapshot, problems, broken_steps)
        jobs = IdSet.union(item.jobs for item in hit if item.holds == Holds.RESULTS) & snapshot.state.all_jobs
        versions = sorted({item.version for item in hit if item.holds == Holds.CODE})
        return RepairCommit(jobs, tuple(problems), tuple(versions)), jobs

    stop_workers(store, *store.transact(decide))


def _lines(problems: dict[str, str], hit: list[Item]) -> list[str]:
    by_path: dict[str, list[Item]] = {}
    for item in hit:
        by_path.setdefault(item.path, []).append(item)
    lines = []
    for path, problem in list(problems.items())[:_MOST_LINES]:
        items = by_path.get(path, [])
        jobs = IdSet.union(item.jobs for item in items)
        lines.append(f"  {path} {problem}" + (f": the {items[0].holds} of {_show_ids(jobs)}" if jobs else ""))
    return lines + ([f"  and {len(problems) - _MOST_LINES:,} more"] if len(problems) > _MOST_LINES else [])


def _show_ids(jobs: IdSet) -> str:
    spans = jobs.spans(5)
    if spans is None:
        return f"{show_count(len(jobs), 'job')} between {jobs.start} and {jobs.stop - 1}"
    ids = ", ".join(str(start) if stop - start == 1 else f"{start}-{stop - 1}" for start, stop in spans)
    return f"{show_count(len(jobs), 'job')} ({ids})"


def _advice(hit: list[Item], repair: bool, mended: bool) -> list[str]:
    lost = show_count(len(IdSet.union(item.jobs for item in hit if item.holds == Holds.RESULTS)), "job")
    lines = [f"A repair{'' if repair else ' (repair=True, or --repair)'} would make {lost} new again."]
    if mended:
        lines = [f"Made {lost} new again; submit runs them."]
    if any(item.holds == Holds.OLD_RESULTS for item in hit):
        lines.append("A repair drops the damaged results that are set aside, so an undo would run their jobs again.")
    if any(item.holds == Holds.CODE for item in hit):
        lines.append("After the repair, the same `map` call stores the code again.")
    if any(item.holds == Holds.STAGE for item in hit):
        lines.append("After the repair, submit takes that stage's rows again, and those that are done stay so.")
    if any(item.holds == Holds.TRACKING for item in hit):
        lines.append(
            "After the repair, the same `map` call takes the tracked files as they are then. "
            "If one has changed since the last `map`, and no call was seen to read it, reset its jobs yourself."
        )
    if any(item.holds == Holds.ARGUMENTS for item in hit):
        lines.append(
            "Arguments can't be repaired from here, and their results are kept. Run the same `map` call again, "
            "which restores them where it can; if not, remove those jobs and map them again."
        )
    return lines
