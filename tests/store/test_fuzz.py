"""Damage to a buffer or a commit is dropped or named: never other data, and never a huge allocation.

FUZZ_EXAMPLES=100000 makes it a long run.
"""

import os
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from registry import RegistryError
from registry.store.buffer import read_frames
from registry.store.format.layout import Marker
from registry.store.log import Log
from registry.store.storage.locations import open_files

SAMPLE = ROOT / "tests/release/format-1"
fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 300)))
runs = st.binary(max_size=9) | st.builds(
    lambda byte, size: byte * size, st.sampled_from([b"\0", b"\xff"]), st.integers(1, 600)
)
edits = st.lists(
    st.tuples(st.floats(0, 1), st.sampled_from(["write", "insert", "drop", "cut"]), runs), min_size=1, max_size=3
)


def harmed(data, changes):
    for where, how, run in changes:
        at = int(where * len(data))
        rest = {
            "write": run + data[at + len(run) :],
            "insert": run + data[at:],
            "drop": data[at + len(run) :],
            "cut": b"",
        }
        data = data[:at] + rest[how]
    return data


@pytest.fixture
def little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 30


@fuzz
@given(edits)
def test_a_damaged_buffer_gives_its_sound_frames_and_no_more(little_memory, changes):
    (path,) = SAMPLE.glob("runs/*/chunks/*.buffer")
    frames = [frame.data for frame in read_frames(open_files(path.parent), path.name)]
    Path("buffer").write_bytes(data := harmed(path.read_bytes(), changes))
    sound = max(count for count in range(len(frames) + 1) if data.startswith(b"".join(frames[:count])))
    assert len(frames) >= 3
    assert [frame.data for frame in read_frames(open_files("."), "buffer")] == frames[:sound]


@fuzz
@given(edits)
def test_a_damaged_commit_is_named(little_memory, changes):
    whole = (SAMPLE / "log/00000001.json").read_bytes()
    Path("log").mkdir(exist_ok=True)
    Path("log/00000001.json").write_bytes(data := harmed(whole, changes))
    if data == whole:
        assert len(Log(open_files("."), Marker(1, "")).read().jobs) == 4
    else:
        with pytest.raises(RegistryError, match=r"00000001\.json does not match its checksum"):
            Log(open_files("."), Marker(1, "")).read()
