"""Of a buffer, the sound frames at the front count, and nothing else."""

import time
from pathlib import Path

import pytest
from faults.calls import hold, note, noted
from faults.kit import assert_squares, held_worker, kill, release, workers_end
from support import until

from registry import Registry, RegistryError


def in_step(x):
    note(x)
    if x >= 4:
        hold(f"go.{x}" if x < 7 else "go")
        time.sleep(0.06)
    return x * x


@pytest.fixture
def left_behind(reg):
    """A chunk of four is sealed. Of the next, a killed worker left a buffer, its frames, and one job not run."""
    jobs = reg.map(in_step, range(8)).submit(chunks=2, workers=1, flush_interval=0)
    worker, contents = held_worker(), [b""]
    for x in (4, 5, 6):
        Path(f"go.{x}").touch()
        until(lambda: jobs.status().done == x + 1)  # noqa: B023
        (path,) = Path("reg").glob("runs/*/chunks/1.0.buffer")
        contents.append(path.read_bytes())
    until(lambda: noted()[7])
    kill(worker)
    workers_end()
    release()
    return path, *(contents[n + 1].removeprefix(contents[n]) for n in range(3))


def flipped(frame, at):
    return frame[:at] + bytes([frame[at] ^ 1 << at % 8]) + frame[at + 1 :]


HARMS = {
    "cut": lambda frame, at: frame[:at],
    "zero-filled": lambda frame, at: frame[:at].ljust(len(frame), b"\0"),
    "garbled": flipped,
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_last_frame_harmed_at_any_byte_is_dropped_and_its_job_runs_again(left_behind, harm):
    path, first, second, last = left_behind
    for at in range(len(last)):
        path.write_bytes(first + second + (harmed := HARMS[harm](last, at)))
        assert Registry("reg").status().done == 6 + (harmed == last), at

    path.write_bytes(first + second + HARMS[harm](last, len(last) // 2))
    assert Registry("reg").reduce(partial=True)["x"] == list(range(6))
    assert_squares(Registry("reg"), range(8))
    assert noted() == dict.fromkeys(range(8), 1) | {6: 2, 7: 2}


def test_nothing_after_a_bad_frame_counts(left_behind):
    path, first, second, last = left_behind
    for content, done in [
        (b"", 4),
        (first + second + last + bytes(4096), 7),
        (first + second + second, 6),
        (first + last, 5),
        (first + flipped(second, 100) + last, 5),
    ]:
        path.write_bytes(content)
        assert Registry("reg").status().done == done

    assert_squares(Registry("reg"), range(8))


def test_a_frame_that_has_been_counted_and_is_then_harmed_is_an_error_not_a_shorter_answer(left_behind):
    path, first, second, last = left_behind
    assert_squares(Registry("reg"), range(8))
    path.write_bytes(first + second + last[:-1])

    with pytest.raises(RegistryError, match="2 of its 3 frames are sound"):
        Registry("reg").reduce("sum(result)")
