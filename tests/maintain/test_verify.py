from pathlib import Path

import pytest
from faults.kit import workers_end
from support import counts, files_in

from registry import Registry, RegistryError


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


HARMS = pytest.mark.parametrize("harm", [flip, cut, Path.unlink])


def half(x):
    return x / 2


@HARMS
@pytest.mark.parametrize("synced", [False, True])
def test_damaged_results_are_named_never_read_and_run_again(reg, harm, synced):
    reg.map(half, range(400)).submit(chunks=4, workers=1).wait()  # a second worker could split a chunk
    if synced:
        reg.sync()
    path = next(Path("reg").glob("results/0/*" if synced else "runs/*/data/2.*"))
    harm(path)
    jobs = 400 if synced else 100
    readers = [lambda: reg.reduce("count(*)"), lambda: list(reg.results()), lambda: reg.copy_to("copy")]
    for read in readers if synced else [*readers, reg.sync]:
        with pytest.raises(RegistryError, match="verify"):
            read()

    found = reg.verify()
    assert (found.ok, found.damaged, found.jobs) == (False, [str(path.relative_to("reg"))], jobs)
    assert ("(0-399)" if synced else "(200-299)") in str(found)
    assert reg.status().done == 400
    assert reg.verify(repair=True).ok
    assert reg.status().new == jobs
    assert reg.submit().reduce("sum(result)").item() == 39900
    assert reg.verify().damaged == []


@HARMS
@pytest.mark.damages
def test_files_too_large_to_check_in_a_query_still_give_no_shorter_answer(reg, harm):
    import os

    reg.map(lambda x: os.urandom(17 << 20), range(2), name="large").submit(chunks=2).wait()
    path = next(Path("reg").glob("runs/*/data/1.*"))
    harm(path)
    with pytest.raises(RegistryError, match="verify"):
        list(reg.results()) if harm is flip else reg.reduce("count(*)")
    with pytest.raises(RegistryError, match="verify"):
        reg.sync()
    assert reg.verify().jobs == 1


@HARMS
def test_every_needed_file_is_checked(reg, harm):
    reg.map(half, [3, 1, 2]).submit().wait()
    workers_end()  # a wait does not outlast a worker that got no chunk, which still beats
    reg.map(half, [2, 3])
    reg.sync()
    reg.clean(older_than=0)
    # A missing last commit can't be told from one that was never made.
    last = max(path for path in files_in("reg") if path.startswith("log/"))
    paths = [path for path in files_in("reg") if path != "registry.json" and (harm is not Path.unlink or path != last)]
    assert {path.partition("/")[0] for path in paths} == {"jobs", "log", "objects", "results", "runs"}
    for path in paths:
        whole = Path("reg", path).read_bytes()
        harm(Path("reg", path))
        assert Registry("reg").verify().damaged == [path]
        Path("reg", path).write_bytes(whole)


def test_purged_arguments_and_code_come_back_with_the_same_map_call(reg):
    reg.map(half, [3, 1, 2]).where("x = 3").submit().wait()
    for path in [*Path("reg").glob("jobs/*/*"), *Path("reg").glob("objects/*")]:
        path.unlink()
    assert not reg.verify(repair=True).ok
    assert counts(reg.status()) == {"new": 2, "done": 1}
    with pytest.raises(RegistryError, match="`map` call again"):
        reg.submit()
    assert list(Registry("reg").map(half, [3, 1, 2]).submit().results()) == [1.5, 0.5, 1]
    assert reg.verify().ok


def test_a_damaged_step_of_an_open_submission_costs_its_chunk(reg):
    reg.map(half, range(40)).submit(chunks=4, workers=1)  # a second worker could split a chunk
    Registry("reg", readonly=True).wait()
    workers_end()  # a flush ends the wait before the seal
    flip(next(Path("reg").glob("runs/*/chunks/1.1")))
    fresh = Registry("reg")
    with pytest.raises(RegistryError, match="verify"):
        fresh.status()
    assert fresh.verify(repair=True).jobs == 10
    assert counts(fresh.status()) == {"new": 10, "done": 30}
    assert fresh.submit().reduce("sum(result)").item() == 390
