"""map(track=): an edited input file is a change to the jobs that have it."""

import os
from pathlib import Path

import pyarrow as pa
import pytest
from faults.kit import workers_end
from support import counts, files_in, run_script

from registry import ChangedError, grid, groups


def text_of(path, k=0):
    return Path(path).read_text()


def write(**texts):
    for name, text in texts.items():
        Path(name).write_text(text)
    return list(texts)


def test_an_edited_file_is_a_change_to_its_jobs_alone(reg):
    args = grid(path=write(a="1", b="2"), k=[0, 1])
    reg.map(text_of, args, track="path").submit().wait()
    workers_end()
    before = files_in("reg")
    reg.map(text_of, args, track="path")
    assert files_in("reg") == before
    os.utime("a", (1, 1))
    assert counts(reg.map(text_of, args, track="path").status()) == {"done": 4}
    write(b="3")
    with pytest.raises(ChangedError, match=r"2 jobs.*the tracked file 'b'\..*on_change"):
        reg.map(text_of, args, track="path")
    for on_change in ("keep", "error"):
        assert list(reg.map(text_of, args, track="path", on_change=on_change).results()) == list("1122")
    write(b="4")
    # Also the job that this call does not name.
    reg.map(text_of, grid(path=["b"], k=[0]), track="path", on_change="rerun")
    jobs = reg.map(text_of, args, track="path")
    assert counts(jobs.status()) == {"done": 2, "new": 2}
    assert list(jobs.submit().results()) == list("1144")


def test_only_files_that_were_touched_are_read_again():
    script = """
        import sys
        from registry import Registry

        sys.addaudithook(lambda event, facts: event == "open" and facts[0] in (b"a", b"b") and print(facts[0].decode()))
        Registry("reg").map(len, ["a", "b"], track="obj")
    """
    write(a="1", b="2")
    assert sorted(run_script(script).split()) == ["a", "b"]
    os.utime("b", (1, 1))
    assert [run_script(script), run_script(script)] == ["b", ""]


@pytest.mark.parametrize("path", ["folder/a", "folder"])
def test_an_edit_that_keeps_the_size_and_the_time_is_a_change(reg, path):
    os.mkdir("folder")
    write(**{"folder/a": "1"})
    reg.map(len, [path], track="obj").submit().wait()
    facts = os.stat("folder/a")
    write(**{"folder/a": "2"})
    os.utime("folder/a", ns=(facts.st_atime_ns, facts.st_mtime_ns))
    with pytest.raises(ChangedError, match="tracked file 'folder/a'"):
        reg.map(len, [path], track="obj")


def test_adding_track_takes_the_files_as_they_are(reg):
    reg.map(len, write(a="1")).submit().wait()
    assert list(reg.map(len, ["a"], track="obj").results()) == [1]
    reg.sync()
    reg.clean(older_than=0)
    write(a="333")
    with pytest.raises(ChangedError, match="tracked file 'a'"):
        reg.map(len, ["a"], track="obj")


def test_every_way_to_hold_a_path_is_tracked(reg):
    odd = os.fsdecode(b"caf\xe9")
    write(**dict.fromkeys(["a", "b", "c", "d", "shared", "key", odd], "1"))
    os.makedirs("folder/inner")
    os.symlink("..", "folder/inner/up")
    write(**{"folder/inner/x": "1"})
    values = [Path("a"), ["b", None], (Path("c"), "d"), "folder", odd, None]

    def map_all(on_change="error"):
        jobs = reg.map(lambda p, k: 0, values, const={"k": Path("shared")}, track=["p", "k"], on_change=on_change)
        table = groups(pa.table({"p": ["key"]}), "p")
        return jobs, reg.map(lambda group: 0, table, name="grouped", track="p", on_change=on_change)

    map_all()
    reg.submit(workers=1).wait()
    for number, name in enumerate(["a", "b", "d", "folder/inner/new", odd, "key", "shared"], 1):
        write(**{name: "2"})
        with pytest.raises(ChangedError) as raised:
            map_all()
        assert repr(name) in str(raised.value)
        map_all("rerun")
        assert reg.status().new == number


@pytest.mark.parametrize(
    ("values", "track", "error", "message"),
    [
        (["gone"], "path", FileNotFoundError, "tracked file 'gone'"),
        ([1], "path", TypeError, "not all its values are paths"),
        ([{"a": "b"}], "path", TypeError, "not all its values are paths"),
        (["a"], "pth", ValueError, "Did you mean 'path'"),
        (["a"], True, TypeError, "track must name"),
    ],
)
def test_what_cannot_be_tracked_is_refused_and_nothing_is_registered(reg, values, track, error, message):
    with pytest.raises(error, match=message):
        reg.map(text_of, values, track=track)
    assert len(reg) == 0
