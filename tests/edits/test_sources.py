"""No stale answer when a source changes, and no alarm when none has."""

import functools
import glob
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from edits.study import called, calls, run, write
from faults.kit import workers_end
from support import configure, files_in, run_python, run_script, until

from registry import ChangedError, Registry, RegistryError, command, grid, groups


def own_file(n):
    called(n)
    return int(Path(f"data/s{n}.txt").read_text())


@functools.cache
def load(year):
    return int(Path(f"data/s{year}.txt").read_text())


def write_samples(count=4):
    for n in range(count):
        write(f"data/s{n}.txt", n)


def test_an_edit_reaches_its_own_job_and_a_touch_a_loss_or_an_undo_none(reg):
    def again(on_change="rerun"):
        return run(reg.map(own_file, range(4), on_change=on_change), chunks=1), calls()

    write_samples()
    again()
    write("data/s2.txt", 20)
    with pytest.raises(ChangedError, match=r"1 job .* the file 'data/s2.txt'"):
        again("error")
    assert again() == ([0, 1, 20, 3], ["2"])
    write_samples()
    os.remove("data/s0.txt")
    assert again("error") == ([0, 1, 2, 3], [])
    write("data/s1.txt", 10)
    assert again("keep") == again("error") == again() == ([0, 1, 2, 3], [])
    assert reg.where("job_outdated").reduce("n")["n"] == [1]


def test_files_of_one_size_and_time_are_told_apart(reg):
    write_samples(3)
    for path in glob.glob("data/*"):
        os.utime(path, (1, 1))  # as from an archive that was made to be reproducible
    assert run(reg.map(own_file, range(2))) == [0, 1]
    shutil.copy2("data/s2.txt", "data/s1.txt")
    os.chmod("data/s0.txt", 0o600)
    calls()
    assert (run(reg.map(own_file, range(2), on_change="rerun")), calls()) == ([0, 2], ["1"])


def test_a_file_that_one_call_cached_belongs_to_the_later_ones(reg):
    seen = {}

    def by_hand(year):
        for each in (year, year - 1):
            seen[each] = seen.get(each) or load.__wrapped__(each)
        return seen[year] - seen[year - 1]

    for fn in (lambda year: load(year) - load(year - 1), by_hand):
        write_samples()
        assert run(reg.map(fn, [1, 2, 3]), chunks=1) == [1, 1, 1]
        write("data/s2.txt", 5)
        jobs = reg.map(fn, [1, 2, 3], on_change="rerun")
        assert (jobs.status().done, run(jobs)) == (1, [1, 4, -2])


READERS = """
    import duckdb, h5py, netCDF4, numpy as np, pandas as pd, polars as pl, pyarrow as pa, xarray as xr
    import pyarrow.csv, pyarrow.dataset, pyarrow.parquet as pq
    from registry import Registry

    def with_h5py(name):
        with h5py.File(name, "r") as file: return file["v"][0]
    def with_netcdf(name):
        with netCDF4.Dataset(name) as file: return file["v"][0]
    def with_duckdb(name):
        other = pa.table({"w": [0]})
        return duckdb.sql(f"SELECT v + w FROM '{name}', other").fetchall()[0][0]

    READERS = {
        "numpy.npy": lambda name: np.load(name)[0],
        "pandas.parquet": lambda name: pd.read_parquet(name)["v"][0],
        "polars.csv": lambda name: pl.scan_csv(name).collect()["v"][0],
        "arrow.parquet": lambda name: pq.read_table(name)["v"][0].as_py(),
        "arrow.csv": lambda name: pyarrow.csv.read_csv(name)["v"][0].as_py(),
        "dataset.parquet": lambda name: pyarrow.dataset.dataset(name).to_table()["v"][0].as_py(),
        "duckdb.parquet": with_duckdb,
        "h5py.h5": with_h5py,
        "netcdf.nc": with_netcdf,
        "xarray.nc": lambda name: xr.load_dataset(name)["v"].item(),
    }

    def save(name, value):
        table, name = pd.DataFrame({"v": [value]}), f"in/{name}"
        if name.endswith(".h5"):
            with h5py.File(name, "w") as file: file["v"] = [value]
        elif name.endswith(".nc"): table.to_xarray().to_netcdf(name)
        elif name.endswith(".npy"): np.save(name, [value])
        else: table.to_csv(name) if name.endswith(".csv") else table.to_parquet(name)

    def read(reader):
        return int(READERS[reader](f"in/{reader}"))

    reg = Registry("reg")
    for name in READERS: save(name, 1)
    print(set(reg.map(read, READERS.keys()).submit(workers=1).results()))
    for name in READERS:
        save(name, 2)
        print(name, reg.map(read, READERS.keys(), on_change="rerun").status().new)
"""


def test_the_readers_of_libraries_are_each_seen_for_their_own_job():
    os.mkdir("in")
    first, *lines = run_script(READERS).splitlines()
    assert (first, [int(line.split()[1]) for line in lines]) == ("{1}", list(range(1, 11))), lines


def test_every_way_of_running_sees_an_edit(reg):
    import polars as pl

    def in_batches(x):
        return x * int(Path("factor.txt").read_text())

    def lazily(x, table):
        return table.collect()["v"][0]

    def answers(factor):
        write("factor.txt", factor), write("table.csv", f"v\n{factor}\n"), write("tool/go.sh", f"echo {factor}")
        options = {"on_change": "rerun"}
        one = reg.map(abs, [1])
        maps = [
            reg.map(in_batches, [1], batch=True, **options),
            reg.map(in_batches, one.select("result AS x"), name="stage", **options),
            reg.map(lazily, [1], const={"table": pl.scan_csv("table.csv")}, **options),
            reg.map(command("cat {}"), ["factor.txt"], **options),
            reg.map(command("cd tool && sh {}.sh", shell=True), ["go"], **options),
        ]
        reg.submit(workers=1, unattended=False)
        return [int(value) for jobs in maps for value in jobs.results()]

    assert (answers(2), answers(3)) == ([2] * 5, [3] * 5)


def test_warm_workers_forget_a_cached_file_and_an_old_variable(reg, monkeypatch):
    def predict(x):
        return load(1) * int(os.environ["WEIGHT"])

    seen = []
    monkeypatch.setenv("WEIGHT", "1")
    with reg.workers(1):
        for content, weight in ((1, "1"), (2, "1"), (2, "10")):
            write("data/s1.txt", content), monkeypatch.setenv("WEIGHT", weight)
            seen += reg.map(predict, [0], on_change="rerun").submit().results()
    assert seen == [1, 2, 20]


def test_an_executor_calls_afresh_unless_it_may_run_only_once():
    script = """
        import sys
        from registry import Registry
        def read(name): return open(f"{name}.txt").read()
        with Registry("reg").executor(1, run_once=len(sys.argv) > 1) as pool:
            future = pool.submit(read, "a")
            print(type(future.exception()).__name__ if future.exception() else future.result())
    """
    seen = []
    for text, words in (("one", []), ("two", []), ("three", ["once"])):
        write("a.txt", text)
        seen.append(run_script(script, *words))
    assert seen == ["one", "two", "ChangedError"]


def test_outputs_count_and_the_stage_that_reads_one_follows_it(reg):
    def make(n, factor):
        called("make", n), write(f"out/{n}.txt", n * factor), write("last.txt", n)
        return f"out/{n}.txt"

    def use(path):
        called("use")
        return int(Path(path).read_text())

    def pipeline(factor, on_change="rerun"):
        made = reg.map(make, [1, 2], const={"factor": factor}, on_change=on_change)
        return run(reg.map(use, made.select("result AS path"))), calls()

    pipeline(1)
    assert pipeline(10) == ([10, 20], ["make 1", "make 2", "use", "use"])
    os.remove("out/2.txt")
    with pytest.raises(ChangedError, match=r"the output 'out/2.txt', which is gone"):
        pipeline(10, "error")
    assert pipeline(10) == ([10, 20], ["make 2"])
    assert pipeline(1) == ([1, 2], ["make 1", "make 2"])


def test_an_output_that_a_job_below_deletes_is_no_change(reg):
    def pipeline(text):
        made = reg.map(command(f"echo {text} > {{}}; echo {{}}", shell=True), ["a.txt"], on_change="rerun")
        used = reg.map(command("cat {path}; rm {path}", shell=True), made.select("result AS path"))
        return made.status().done, run(used)

    assert [pipeline("x"), pipeline("x"), pipeline("y")] == [(0, ["x"]), (1, ["x"]), (0, ["y"])]


def test_a_listing_changes_with_other_names_but_not_with_the_maps_own(reg):
    def count(n):
        write(f"data/made{n}.txt", n)
        return len(glob.glob("data/s*.txt")) + 0 * len(os.listdir("data"))

    write_samples(2)
    assert run(reg.map(count, [0, 1])) == run(reg.map(count, [0, 1])) == [2, 2]
    write_samples(3)
    assert run(reg.map(count, [0, 1], on_change="rerun")) == [3, 3]


def test_a_variable_is_stored_as_a_digest_and_another_value_is_refused(reg, monkeypatch):
    def mode(x):
        return len(os.getenv("STUDY_MODE", "")), len(os.environ[f"PART_{x}"])

    monkeypatch.setenv("PART_1", "a")
    assert run(reg.map(mode, [1])) == [(0, 1)]
    monkeypatch.setenv("PART_1", "bb")
    with pytest.raises(ChangedError, match="the variable PART_1"):
        reg.map(mode, [1])
    monkeypatch.setenv("STUDY_MODE", value := os.urandom(8).hex())
    with pytest.raises(ChangedError, match="variable STUDY_MODE"):
        Registry("reg").map(mode, [1])
    assert Registry("reg").map(mode, [1], ignore=["$STUDY_MODE", "$PART_*"]).status().done == 1
    jobs = reg.map(mode, [1], on_change="rerun")
    monkeypatch.setenv("STUDY_MODE", "rough")
    with pytest.raises(RegistryError, match="STUDY_MODE"):
        jobs.submit()
    jobs.submit(workers=0)
    assert "STUDY_MODE" in run_python("-m", "registry", "work", "reg", check=False).stderr
    assert not any(value.encode() in Path("reg", name).read_bytes() for name in files_in("reg"))
    reg.cancel()


def test_a_library_counts_by_its_version_unless_the_settings_ignore_it():
    def with_version(version):
        shutil.rmtree("site-packages", ignore_errors=True)
        write(f"site-packages/tiny_stats-{version}.dist-info/RECORD", "tiny.py,,\n")
        write("site-packages/tiny.py", "")
        source = "import tiny, registry\nregistry.Registry('reg').map(lambda x: tiny.__name__, [1]).submit().wait()"
        write("script.py", source)
        return run_python("script.py", env={"PYTHONPATH": os.path.abspath("site-packages")}, check=False).stderr

    assert with_version("1.0") == ""
    assert "library tiny (from 1.0 to 2.0)" in with_version("2.0")
    configure('ignore = ["tiny-stats"]')
    assert with_version("3.0") == ""


def test_the_order_of_a_dict_counts_and_a_row_keeps_its_seed(reg):
    import random

    def keys(own, shared):
        return "".join([*own, *shared]), random.random()

    def mapped(own, shared, on_change="rerun"):
        own, shared = dict.fromkeys(own), dict.fromkeys(shared)
        return Registry("reg").map(keys, grid(own=[own]), const={"shared": shared}, seed=1, on_change=on_change)

    ((_, drawn),) = run(mapped("ab", "xy"))
    for orders in (("ba", "xy"), ("ab", "yx")):
        with pytest.raises(ChangedError, match=r"order of a dict .*sort it"):
            mapped(*orders, "error")
    assert (run(mapped("ba", "xy")), len(reg)) == ([("baxy", drawn)], 1)
    assert mapped("ab", "xy", "error").status().done == 1
    assert run(mapped("ab", "yx")) == [("abyx", drawn)]


def test_an_error_names_the_function_inside_a_dict():
    script = """
        from registry import Registry
        def probit(x): return {}
        METHODS = {{"probit": probit}}
        Registry("reg").map(lambda x: METHODS["probit"](x), [1]).submit().wait()
    """
    run_script(script.format(1))
    write("script.py", Path("script.py").read_text().replace("return 1", "return 2"))
    assert "global METHODS, function probit" in run_python("script.py", check=False).stderr


ORDINARY = """
    import logging, os, sqlite3, tempfile
    from registry import Registry

    def work(n):
        import matplotlib.figure, numba, sklearn.datasets
        import kernel
        logging.basicConfig(filename="run.log", filemode="w", level="INFO", force=True)
        logging.info("job %d in %s", n, os.environ.get("SLURM_JOB_ID"))
        with tempfile.NamedTemporaryFile("w", dir=".") as scratch, sqlite3.connect("shared.db") as db:
            db.execute("CREATE TABLE IF NOT EXISTS t (n)"), db.execute("INSERT INTO t VALUES (?)", [n])
        matplotlib.figure.Figure().savefig(f"plot{n}.png")
        return kernel.twice(n) + len(sklearn.datasets.load_iris().target) + len(open("input.txt").read())

    jobs = Registry("reg").map(work, range(3))
    print(jobs.status().done, *jobs.submit(workers=1).results())
"""


def test_an_ordinary_script_raises_no_alarm_in_another_allocation_or_in_a_copy(monkeypatch):
    os.mkdir("first"), monkeypatch.chdir("first")
    write("input.txt", "x"), write("kernel.py", "import numba\n@numba.njit(cache=True)\ndef twice(n): return 2 * n")
    assert run_script(ORDINARY, env={"SLURM_JOB_ID": "1"}) == "0 151 153 155"
    workers_end()  # a last heartbeat may still be a draft
    shutil.copytree(".", "../second", copy_function=shutil.copy), monkeypatch.chdir("../second")
    assert run_script(ORDINARY, env={"SLURM_JOB_ID": "2"}) == "3 151 153 155"


def test_a_forked_process_and_a_module_that_a_program_runs_are_seen(reg):
    def in_a_fork(n):
        import multiprocessing

        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply(own_file, [n])

    def answers(value):
        write("data/s0.txt", value), write("tool.py", f"print({value})")
        program = command(f"{sys.executable} -B -m tool {{n}}")
        return [int(run(reg.map(fn, [0], on_change="rerun"))[0]) for fn in (in_a_fork, program)]

    assert (answers(1), answers(2)) == ([1, 1], [2, 2])


@pytest.mark.parametrize("how", ["loky", "spawn", "forkserver"])
def test_what_a_spawned_process_reads_is_seen(how):
    write("reader.py", "import glob\ndef total(n): return sum(int(open(p).read()) for p in glob.glob(f'd{n}/*'))")
    script = """
        import multiprocessing, sys, joblib, reader
        from registry import Registry
        def work(n, how):
            if how == "loky":
                return joblib.Parallel(2)([joblib.delayed(reader.total)(n)])[0]
            with multiprocessing.get_context(how).Pool(1) as pool:
                return pool.apply(reader.total, [n])
        if __name__ == "__main__":
            print(*Registry("reg").map(work, [0], const={"how": sys.argv[1]}, on_change="rerun").submit().results())
    """
    seen = []
    for name, value in (("a", 1), ("a", 2), ("b", 5)):
        write(f"d0/{name}", value)
        seen.append(run_script(script, how))
    assert seen == ["1", "2", "7"]


def test_a_folder_that_a_program_is_given_is_an_input_unless_it_takes_output(reg):
    write("tool.sh", 'find "$1" -type f | sort | xargs cat | tee "$(mktemp -p "$2")"')

    def again():
        jobs = reg.map(command("sh tool.sh {sample} out"), ["s1", "s2"], on_change="rerun")
        return jobs.status().done, run(jobs, chunks=1)

    write("s1/a", "a"), write("s2/deep/b", "b"), write("out/old", "")
    assert (again(), again()) == ((0, ["a", "b"]), (2, ["a", "b"]))
    write("s2/deep/b", "B")
    assert again() == (1, ["a", "B"])
    write("s1/c", "c")
    assert again() == (1, ["ac", "B"])


def test_a_worker_that_has_another_version_of_a_library_calls_nothing():
    for place, version in (("ours", "1.0"), ("theirs", "2.0")):
        write(f"{place}/site-packages/tiny-{version}.dist-info/RECORD", "")
        write(f"{place}/site-packages/tiny.py", "")
    script = """
        import os, sys, tiny, registry
        jobs = registry.Registry("reg").map(lambda x: tiny.__name__, [1], ignore=sys.argv[1:])
        os.rename("ours", "old"), os.rename("theirs", "ours")  # an upgrade while the jobs wait
        print(jobs.submit().wait())
        os.rename("ours", "theirs"), os.rename("old", "ours")
    """
    env = {"PYTHONPATH": os.path.abspath("ours/site-packages")}
    assert "mapped with tiny 1.0, and the worker on" in run_script(script, env=env)
    assert Registry("reg").status().done == 0
    run_script(script, "tiny", env=env)
    assert Registry("reg").status().done == 1


def test_under_run_once_only_an_edit_of_the_script_runs_a_job_again(reg, monkeypatch):
    def send(n, text):
        return own_file(n), os.environ["STUDY_ARM"]

    def again(text):
        return run(reg.map(send, [0], const={"text": text}, on_change="rerun"), run_once=True), calls()

    write_samples(), monkeypatch.setenv("STUDY_ARM", "a")
    again("hello")
    write("data/s0.txt", 5)
    with pytest.raises(ChangedError, match=r"s0.txt.*run_once"):
        again("hello")
    write_samples(), monkeypatch.setenv("STUDY_ARM", "b")
    with pytest.raises(ChangedError, match=r"STUDY_ARM.*run_once"):
        again("hello")
    assert again("bye") == ([(0, "b")], ["0"])


@pytest.mark.parametrize("kind", [dict, SimpleNamespace], ids=["data", "object"])
def test_a_stage_follows_the_order_of_a_dict_in_a_result(reg, kind):
    def make(n, keys):
        inner = dict.fromkeys(keys[::-1] if n else keys, 0)
        return {"whole": [inner] if kind is dict else [inner, kind()], "outer": kind(inner=inner)}

    def answers(keys):
        top = reg.map(make, [0, 1], const={"keys": keys}, on_change="rerun")
        stages = [
            reg.map(lambda whole: "".join(whole[0]), top.select("whole"), name="rows"),
            reg.map(lambda inner: "".join(inner), top.select('"outer".inner AS "inner"'), name="fields"),
            reg.map(lambda rows: "".join(rows["whole"][0][0]), groups(top.select("n, whole"), by="n"), name="groups"),
        ]
        return [run(stage) for stage in stages]

    assert (answers("ab"), answers("ba")) == ([["ab", "ba"]] * 3, [["ba", "ab"]] * 3)


def test_the_files_under_a_prefix_that_a_program_is_given_count(reg):
    write("tool.sh", 'cat "$1.index" | tee "$2.up"')

    def again():
        jobs = reg.map(command("sh tool.sh ref/{sample} out/{sample}"), ["s2", "s20"], on_change="rerun")
        return jobs.status().done, run(jobs)

    write("ref/s2.index", "a"), write("ref/s20.index", "b"), os.mkdir("out")
    assert (again(), again()) == ((0, ["a", "b"]), (2, ["a", "b"]))
    os.remove("out/s20.up")
    assert again() == (1, ["a", "b"]) and os.path.exists("out/s20.up")
    write("ref/s2.index", "A")
    assert again() == (1, ["A", "b"])


def test_no_answer_rests_on_a_file_that_was_edited_under_a_running_call(reg):
    def slow(n):
        value = own_file(n)
        write("has_read", "")
        until(Path("go").exists)
        return value

    def study():
        top = reg.map(slow, [1], on_change="rerun", ignore=["has_read"])
        return reg.map(lambda y: -y, top.select("result AS y"), name="below").submit(workers=1)

    write_samples(), study(), until(Path("has_read").exists)
    write("data/s1.txt", 10)
    below = study()
    write("go", "")
    for selection in (below, reg):
        with pytest.raises(ChangedError, match=r"were running when the file 'data/s1.txt' changed"):
            selection.reduce("sum(result)")
    assert list(study().results()) == [-10]


def test_a_file_that_changes_after_its_calls_have_ended_takes_no_answer_away(reg):
    def slow(n):
        until(Path("go").exists)
        return own_file(n)

    write_samples()
    for rows in ([1], [2]):
        reg.map(slow, rows).submit(workers=1)
    write("go", "")
    reg.wait()
    write("data/s1.txt", 10)
    assert reg.reduce("sum(result)").item() == 3
