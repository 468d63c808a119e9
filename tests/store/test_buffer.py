"""Of a buffer, the sound frames at the front count, and nothing else."""

import time
from itertools import pairwise
from pathlib import Path

import pytest
from faults.calls import hold, note, noted
from faults.kit import assert_squares, held_worker, kill, release, workers_end
from support import counts, until

from registry import Registry, RegistryError
from registry.store.buffer import Buffer
from registry.store.storage.locations import open_files


def in_step(x):
    note(x)
    if x >= 4:
        hold(f"go.{x}" if x < 7 else "go")
    time.sleep(0.06 if x >= 4 else 0.001)  # so that each call is a burst of its own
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


@pytest.mark.damages
def test_a_frame_that_has_been_counted_and_is_then_harmed_is_an_error_not_a_shorter_answer(left_behind):
    path, first, second, last = left_behind
    assert_squares(Registry("reg"), range(8))
    path.write_bytes(first + second + last[:-1])

    with pytest.raises(RegistryError, match="2 of its 3 frames are sound"):
        Registry("reg").reduce("sum(result)")


@pytest.fixture
def frames():
    files, buffer, ends = open_files("."), Buffer("buffer"), [0]
    for job_id in range(3):
        buffer = buffer.append(files, None, b"some\0\0records", job_id)
        ends.append(buffer.size)
    return [Path("buffer").read_bytes()[start:stop] for start, stop in pairwise(ends)]


def read_back(content):
    Path("buffer").write_bytes(content)
    buffer = Buffer("buffer").caught_up(open_files("."))
    return buffer.frames, buffer.is_damaged


def test_a_torn_end_is_no_damage(frames):
    first, second, last = frames
    for at in range(len(last)):
        assert read_back(first + second + last[:at]) == (2, False), at
    for at in range(len(last) - 3):
        assert read_back(first + second + last[:at].ljust(len(last), b"\0")) == (2, False), at
    assert read_back(first + second + last + bytes(4096)) == (3, False)


def test_any_flipped_bit_and_any_frame_out_of_turn_is_damage(frames):
    whole = b"".join(frames)
    for at in range(len(whole)):
        for bit in range(8):
            harmed = whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :]
            assert read_back(harmed) == (at // len(frames[0]), True), (at, bit)
    first, second, last = frames
    for middle in (b"", first, bytes(len(second)), second[:40], second[:40].ljust(len(second), b"\0")):
        assert read_back(first + middle + last) == (1, True)


def test_verify_names_damage_in_a_buffer_and_keeps_the_frames_before_it(left_behind):
    path, first, second, last = left_behind
    path.write_bytes(first + second + last[:-1])
    assert Registry("reg").verify().ok
    path.write_bytes(first + second + last)
    reg = Registry("reg")
    assert reg.status().done == 7
    path.write_bytes(first + flipped(second, 100) + last)
    found = reg.verify()
    assert (found.ok, found.damaged, found.jobs) == (False, [str(path.relative_to("reg"))], 3)
    assert reg.verify(repair=True).ok
    assert counts(reg.status()) == {"done": 5, "new": 3}
    assert reg.verify().ok
    assert_squares(reg.submit(), range(8))


def test_run_once_holds_past_damage_in_a_buffer(reg):
    reg.map(in_step, range(6)).submit(chunks=1, run_once=True)
    worker = held_worker()
    kill(worker)
    workers_end()
    (path,) = Path("reg").glob("runs/*/chunks/*.buffer")
    path.write_bytes(flipped(path.read_bytes(), path.stat().st_size // 3))
    Path("go.4").touch(), Path("go.5").touch()
    assert not Registry("reg").verify().ok
    status = Registry("reg").wait()
    assert status.done + status.lost == 6 and status.done < 4
    assert noted() == dict.fromkeys(range(5), 1)
