"""A stage's life: waiting, blocked, stale, set aside."""

import time
from pathlib import Path

import pytest
from faults.kit import workers_end
from stages.steps import add_one, calls, share, square, total
from support import counts, files_in

from registry import ChangedError, IncompleteError, Query, Registry, RegistryError, grid, groups

DRIVEN = {"workers": 1, "unattended": False}


def chain(reg, xs, sql="y"):
    top = reg.map(square, xs)
    return top, reg.map(add_one, top.select(sql))


def test_a_stage_waits_for_its_rows_and_a_finished_script_writes_nothing(reg):
    Path("hold").touch()
    top, stage = chain(reg, range(4))
    assert isinstance(top.select(), Query)
    assert "rows to come of 'add_one'" in repr(stage)
    stage.submit(**DRIVEN)
    for asks in (len, lambda jobs: jobs.where("y > 0"), lambda jobs: jobs.sample(1), lambda j: j.reduce(partial=True)):
        with pytest.raises(IncompleteError, match="waits for 4 jobs of 'square'"):
            asks(stage)
    assert (reg.status().waiting, stage.status().waiting, top.status().waiting, len(reg)) == (1, 1, 0, 4)
    Path("hold").unlink()
    assert list(stage.results()) == [{"z": z} for z in (1, 2, 5, 10)]
    assert (calls(), reg.wait().waiting, len(stage)) == ({"square": 4, "add_one": 4}, 0, 4)
    workers_end()  # a last heartbeat may still be a draft
    before = files_in("reg")
    again = Registry("reg")
    assert chain(again, range(4))[1].submit(**DRIVEN).reduce("sum(z)").item() == 18
    assert again.submit().reduce("SELECT sum(z * x) FROM square JOIN add_one USING (y)").item() == 42
    assert (files_in("reg"), calls()) == (before, {})


def test_only_changed_rows_are_called_and_the_others_are_set_aside(reg):
    chain(reg, [1, 2, 3])[1].submit(**DRIVEN).wait()
    calls()
    stage = chain(reg, [-1, 2, 4])[1]
    for asks in (stage.reduce, stage.results, lambda: reg.reduce("FROM add_one"), lambda: reg.result(3), reg.reduce):
        with pytest.raises(IncompleteError, match="stale"):
            asks()
    assert (stage.status().total, stage.status().waiting) == (0, 1)
    assert stage.submit(**DRIVEN).reduce("z")["z"] == [2, 5, 17]
    assert calls() == {"square": 2, "add_one": 1}
    assert reg.reduce("SELECT count(*) FROM jobs WHERE job_map = 'add_one'").item() == 3
    reg.sync()
    reg.clean(older_than=0)
    reg.copy_to("copy")
    for place in (reg, Registry("copy")):
        assert place.verify().ok
        assert [
            row["z"] for row in chain(place, [3, 2, 1], "SELECT y FROM results ORDER BY y DESC")[1].submit().results()
        ] == [10, 5, 2]
    assert calls() == {}
    with pytest.raises(ChangedError, match="another query"):
        stage.reduce()
    with pytest.raises(RegistryError, match="add_one"):
        Registry("merged").merge(reg)
    reg["add_one"].remove()
    assert "add_one" not in reg
    chain(reg, [4])[1].submit(**DRIVEN).wait()
    assert calls() == {"add_one": 1}


def test_work_stops_where_values_stop_changing(reg):
    top, stage = chain(reg, range(3))
    stage.submit(**DRIVEN).wait()
    calls()
    top.where("x = 1").reset()
    assert reg.status().waiting == 1
    assert counts(stage.submit(**DRIVEN).wait()) == {"done": 3}
    assert calls() == {"square": 1}
    stage.where("y = 4").remove()
    assert stage.submit(**DRIVEN).reduce("sum(z)").item() == 8
    assert calls() == {"add_one": 1}


def test_a_failure_above_blocks_by_name_until_it_is_mended(reg):
    Path("bad2").touch()
    top, stage = chain(reg, range(3))
    lenient = reg.map(add_one, top.select("y", partial=True), name="lenient")
    below = reg.map(lambda z: z, stage.select("z"), name="below")
    assert reg.submit(**DRIVEN).wait().waiting == 2
    with pytest.raises(
        IncompleteError, match=r"(?s)'add_one' is blocked by 1 job of 'square'.*job 2 is failed.*'below'"
    ):
        below.reduce()
    assert lenient.reduce("z")["z"] == [1, 2]
    Path("bad2").unlink()
    reg.submit(**DRIVEN)
    assert list(below.results()) == lenient.reduce("z")["z"] == [1, 2, 5]


@pytest.mark.parametrize(
    ("sql", "message"),
    [("y + nope AS y", "no column 'nope'"), ("* EXCLUDE (odd)", "unknown: 'x'"), ("y::DATE AS y", "DATE")],
)
def test_a_query_that_fails_when_its_time_comes_blocks_its_stage(reg, sql, message):
    with pytest.raises(IncompleteError, match=f"(?s)is blocked: .*{message}"):
        chain(reg, [1], sql)[1].submit(**DRIVEN).reduce()
    assert chain(reg, [1])[1].submit(**DRIVEN).reduce("z").item() == 2


def test_no_rows_is_a_finished_stage_and_so_is_what_follows(reg):
    _, stage = chain(reg, [1], "SELECT y FROM results WHERE y > 1")
    below = reg.map(lambda z, k: z, grid(stage.select("z"), k=[1, 2]), name="below")
    grouped = reg.map(total, groups(stage.select(), by="z"))
    assert reg.submit(**DRIVEN).wait().waiting == 0
    assert (len(stage), len(below), len(grouped), list(below.results())) == (0, 0, 0, [])


def test_a_changed_group_or_const_table_runs_again_unless_under_run_once(reg):
    def study(xs, **options):
        top = reg.map(square, xs)
        sums = reg.map(total, groups(top.select(), by="odd"))
        shares = reg.map(share, [1, 2], const={"whole": top.select("sum(y) FILTER (odd = 1)")})
        reg.submit(**DRIVEN, **options)
        return sums, shares

    sums, shares = study([3, 2, 1])
    assert list(sums.results()) == [{"sum": 4, "xs": [2]}, {"sum": 10, "xs": [3, 1]}]
    assert (list(shares.results()), reg.debug(shares.reduce("min(job_id)").item())) == ([0.1, 0.2], 0.1)
    calls()
    study([3, 2, 1, 4])
    reg.wait()
    assert calls() == {"square": 1, "total": 1}
    with pytest.warns(UserWarning, match="is blocked: The sources of"):
        sums, shares = study([2, 1, 4], run_once=True)
    for stage in (sums, shares):
        with pytest.raises(IncompleteError, match="under run_once"):
            stage.reduce()
    assert calls() == {}
    odd = reg.where("job_map = 'total' AND odd = 1")
    odd.reset()
    shares.reset()
    reg.submit(**DRIVEN, run_once=True)
    assert (sums.reduce("sum")["sum"], list(shares.results())) == ([20, 1], [1.0, 2.0])
    assert calls() == {"total": 1, "share": 2}


def test_cancel_withdraws_a_held_submit(reg):
    Path("hold").touch()
    top, stage = chain(reg, [1])
    stage.submit(**DRIVEN).cancel()
    Path("hold").unlink()
    assert (counts(reg.wait()), calls()) == ({"done": 1}, {"square": 1})
    assert "not submitted" in str(stage.status())
    assert top.status().done == 1


def test_each_stage_keeps_its_own_options(reg):
    Path("hold").touch()
    top, stage = chain(reg, range(6))
    below = reg.map(lambda z: z, stage.select("z"), name="below")
    top.submit(chunks=1, **DRIVEN)
    stage.submit(chunks=2, **DRIVEN)
    below.submit(chunks=3, **DRIVEN)
    Path("hold").unlink()
    reg.wait()
    chunks = reg.reduce("SELECT job_map, count(DISTINCT job_chunk) AS n FROM jobs GROUP BY ALL ORDER BY n")
    assert (chunks["job_map"], chunks["n"]) == (["square", "add_one", "below"], [1, 2, 3])


def test_a_stage_tracks_the_files_that_its_rows_name(reg):
    def study(**options):
        paths = reg.map(lambda name: {"path": Path(name)}, ["a", "b"], name="paths")
        return reg.map(lambda path: path.read_text(), paths.select("path"), name="read", track="path", **options)

    for name in "ab":
        Path(name).write_text(name)
    assert list(study().submit(**DRIVEN).results()) == ["a", "b"]
    Path("b").write_text("new")
    with pytest.raises(ChangedError, match="'b'"):
        study()
    assert counts(study(on_change="rerun").status()) == {"done": 1, "new": 1}
    assert list(study().submit(**DRIVEN).results()) == ["a", "new"]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT y FROM 'names.csv'", "Read the file in a map"),
        ("SELECT y FROM results, read_csv('names.csv')", "Read the file in a map"),
        ("SELECT y FROM results WHERE random() < 0.5", r"random\(\)"),
        ("SELECT y FROM results WHERE today() > '2020-01-01'", "today"),
        ("SELECT y FROM results WHERE current_date > '2020-01-01'", "current_date"),
        ("SELECT y FROM results USING SAMPLE 1", "sample"),
        ("SELECT y FROM sqare", "Did you mean 'square'"),
        ("SELECT y FROM jobs", "can't read `jobs`"),
        ("SELECT z AS y FROM below", "its own results, through 'below'"),
        ("SELECT y FROM add_one", "its own results"),
        ("SELECT y AS why FROM results", "unknown: 'why'"),
        ("SELECT FROM WHERE", "can't be read"),
    ],
)
def test_a_query_that_cannot_serve_is_refused_at_once(reg, sql, message):
    top, stage = chain(reg, [1])
    reg.map(lambda z: z, stage.select("z"), name="below")
    before = files_in("reg")
    with pytest.raises((ValueError, TypeError), match=message):
        reg.map(add_one, top.select(sql))
    assert files_in("reg") == before


def test_a_query_goes_only_where_a_table_goes(reg):
    top, _ = chain(reg, [1])
    with pytest.raises(TypeError, match="Query has no rows yet"):
        reg.map(share, [1], const={"whole": [top.select()]})
    with pytest.raises(ValueError, match="belongs to the registry"):
        Registry("other").map(add_one, top.select("y"))
    with pytest.raises(ChangedError, match="is a stage"):
        reg.map(add_one, [1])
    top.remove()
    assert "'square', which it reads, was removed" in str(reg.status())


def test_repairing_a_const_table_keeps_the_results_unless_the_table_has_changed(reg):
    def stage_over(xs):
        const = {"table": reg.map(square, xs).select("y")}
        return reg.map(lambda k, table: (sum(table["y"]), time.time()), range(2), const=const, name="stage")

    def damage_and_repair():
        name = reg._store.log.read().stages["stage"].taken.const["table"].objects[0]
        Path("reg/objects", name).write_bytes(b"damaged")
        assert "those that are done stay so" in reg.verify(repair=True).text
        assert reg.verify().ok

    before = list(stage_over([1, 2]).submit(**DRIVEN).results())
    damage_and_repair()
    assert list(reg["stage"].submit(**DRIVEN).results()) == before
    damage_and_repair()
    assert [whole for whole, _ in stage_over([1, 3]).submit(**DRIVEN).results()] == [10, 10]
