"""An edit destroys nothing, and an undo calls nothing."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest
from edits.study import called, calls, run, write
from support import run_python, run_script, until, write_script

from registry import ChangedError, Registry, current_job, grid, groups


def scale(x, factor):
    called(x, factor)
    print("scaling by", factor)
    (current_job().dir / "made").write_text(str(factor))
    return x * factor


def scaled(reg, factor, on_change="rerun", rows=(1, 2, 3)):
    return reg.map(scale, rows, const={"factor": factor}, on_change=on_change)


def test_a_trial_on_one_row_is_undone_with_logs_and_folders_through_all_maintenance(reg, capsys):
    first = scaled(reg, 2)
    assert run(first) == [2, 4, 6]
    assert run(scaled(reg, 10, rows=[1])) == [10]
    assert "set aside 3 results. What changed: const factor" in capsys.readouterr().err
    assert "3 results set aside" in str(reg.status())
    with pytest.raises(ChangedError, match="other code since"):
        first.reduce("sum(result)")
    reg.sync(), reg.clean(older_than=0), reg.copy_to("copy"), calls()
    for each in (reg, Registry("copy")):
        assert run(scaled(each, 2)) == [2, 4, 6]
        assert (each.log(0), each.reduce("sum(result)", partial=True).item(), calls()) == ("scaling by 2\n", 12, [])
    assert sorted(path.read_text() for path in Path("reg/dirs").rglob("made")) == ["10", "2", "2", "2"]
    assert reg.clean(older_than=0, old_results=True).jobs == 1
    assert sorted(path.read_text() for path in Path("reg/dirs").rglob("made")) == ["2", "2", "2"]
    assert (run(scaled(reg, 10, rows=[1])), calls()) == ([10], ["1 10"])


def test_reset_destroys_what_is_set_aside_too(reg):
    run(scaled(reg, 2))
    scaled(reg, 3).where("x = 1").reset()
    assert scaled(reg, 2).status().done == 2


def test_keep_is_remembered_and_one_run_can_answer(reg, monkeypatch, capsys):
    run(scaled(reg, 2))
    with pytest.raises(ChangedError, match=r"3 jobs .* const factor\. Their calls took .*BATCHREG_ON_CHANGE"):
        scaled(Registry("reg"), 3, "error")
    monkeypatch.setenv("BATCHREG_ON_CHANGE", "keep")
    scaled(reg, 3, "error")
    monkeypatch.setenv("BATCHREG_ON_CHANGE", "kept")
    with pytest.raises(ValueError, match="BATCHREG_ON_CHANGE"):
        scaled(reg, 3, "error")
    monkeypatch.delenv("BATCHREG_ON_CHANGE")
    for on_change in ("error", "rerun", "keep"):
        jobs = scaled(reg, 3, on_change)
        assert "3 outdated jobs" in capsys.readouterr().err
    jobs.where("job_outdated AND x = 2").reset()
    assert run(jobs) == [2, 6, 6]
    assert reg.reduce("SELECT job_outdated FROM jobs ORDER BY x")["job_outdated"] == [True, False, True]
    assert "2 outdated" in str(reg.status())


def test_an_edit_while_jobs_run_takes_what_is_flushed_and_nothing_later(reg):
    def gated(x, factor):
        time.sleep(0.05)  # so that each result is handed over before the next call
        while x == 3 and factor == 2 and not Path("go").exists():
            time.sleep(0.02)
        return scale(x, factor)

    def mapped(factor):
        return reg.map(gated, range(5), const={"factor": factor}, on_change="rerun")

    mapped(2).submit(chunks=1, workers=1, flush_interval=0)
    until(lambda: reg.status().done == 3)
    jobs = mapped(3)
    Path("go").touch()
    assert run(jobs) == [0, 3, 6, 9, 12]
    assert mapped(2).status().done == 3
    assert run(mapped(2)) == [0, 2, 4, 6, 8]
    assert reg.reduce("count(*) AS n, sum(result) AS total").to_pylist() == [{"n": 5, "total": 20}]


def test_a_group_and_the_stage_below_it_come_back(reg):
    def total(group):
        called("total")
        return sum(group["v"].to_pylist())

    def pipeline(values, on_change="rerun"):
        totals = reg.map(total, groups(pa.table({"k": ["a", "b"], "v": values}), by="k"), on_change=on_change)
        return run(reg.map(scale, totals.select("result AS x"), const={"factor": 2})), calls()

    assert pipeline([1, 2]) == ([2, 4], ["1 2", "2 2", "total", "total"])
    assert pipeline([1, 5]) == ([2, 10], ["5 2", "total"])
    assert pipeline([1, 2]) == ([2, 4], [])
    assert pipeline([7, 2], "keep") == pipeline([7, 2]) == ([2, 4], [])
    assert len(reg.where("job_outdated")) == 1
    assert (pipeline([1, 2]), len(reg.where("job_outdated"))) == (([2, 4], []), 0)


METHODS = """
    from registry import Registry, grid

    def ols(x): return x + {ols}
    def probit(x): return x + {probit}
    def apply(method, x): return method(x)

    reg = Registry("reg")
    jobs = reg.map(apply, grid(method=[ols, probit], x=[0, 10]))
    print(jobs.status().done, reg.submit(workers=1).reduce("sum(result)").item())
"""


def test_the_rows_of_an_edited_method_leave_and_come_back():
    printed = [run_script(METHODS.format(ols=1, probit=probit)) for probit in (2, 3, 2)]
    assert printed == ["0 26", "2 28", "4 26"]


def test_a_row_taken_off_the_sheet_leaves_in_a_later_process():
    script = """
        import sys
        from registry import Registry, grid

        def measure(sample, depth, rep): return depth

        reg = Registry("reg")
        jobs = reg.map(measure, grid("sheet.csv", rep=range(int(sys.argv[1]))), ignore="notes")
        print(jobs.status().done, reg.submit(workers=1).reduce("SELECT sum(result) FROM measure").item())
    """
    printed = []
    for rows, reps in (("a,1,x\nb,10,y", 2), ("a,1,other words", 1), ("a,1,\nb,10,", 2)):
        write("sheet.csv", f"sample,depth,notes\n{rows}\n")
        printed.append(run_script(script, reps))
    assert printed == ["0 22", "1 2", "4 22"]


def test_a_maps_name_means_the_rows_of_this_script(reg, capsys):
    run_script("from registry import *; Registry('reg').map(abs, [100]).submit(workers=1).wait()")
    jobs = reg.map(abs, [1, 2]).submit(workers=1)
    assert jobs.reduce("SELECT sum(result) FROM abs").item() == 3
    assert "leaves out 1" in capsys.readouterr().err
    assert run(reg.map(lambda x: x, jobs.select("SELECT sum(result) AS x FROM abs"))) == [3]
    assert reg["abs"].reduce("SELECT sum(result) FROM abs").item() == 103


def test_merge_revives_nothing_and_carries_what_results_were_made_from(reg):
    def read(path):
        return Path(path).read_text()

    write("a.txt", 1)
    other = Registry("other")
    run(other.map(read, grid(path=["a.txt"])))
    run(scaled(other, 2))
    scaled(other, 3)
    reg.merge(other)
    assert (reg["read"].status().done, scaled(reg, 2).status().done) == (1, 0)
    write("a.txt", 2)
    with pytest.raises(ChangedError, match=r"a\.txt"):
        reg.map(read, grid(path=["a.txt"]))


def test_drivers_that_race_through_the_same_edits_call_each_job_once_for_each_code(reg):
    script = write_script("""
        import sys
        from registry import Registry, grid
        def f(x, factor, sd=1):
            print(x, factor, sd, file=open("calls.log", "a"))
            return x * factor * sd
        rows = grid(x=range(3), **({"sd": [1, 2]} if sys.argv[2] == "more" else {}))
        jobs = Registry("reg").map(f, rows, const={"factor": int(sys.argv[1])}, on_change="rerun")
        print(sum(jobs.submit(workers=1).results()))
    """)
    with ThreadPoolExecutor(2) as threads:
        for words, total in (("1 less", 3), ("2 less", 6), ("1 more", 9)):
            both = [threads.submit(run_python, script, *words.split()) for _ in range(2)]
            assert [int(each.result().stdout) for each in both] == [total] * 2
    made = calls()
    assert len(made) == len(set(made)) == 9
