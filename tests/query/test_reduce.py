import dataclasses
import datetime as dt
import itertools
import os
import time
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from faults.kit import workers_end
from support import bytes_stored, configure, until

from registry import IncompleteError, Registry, RegistryError, grid


def pick(i, values):
    return values[i]


def returning(reg, values, name="pick", chunks=2):
    return reg.map(pick, range(len(values)), const={"values": values}, name=name).submit(chunks=chunks, workers=1)


def test_the_three_forms(reg):
    reg.map(lambda n, rep: n * rep, grid(n=[3, 1], rep=range(3)), name="f").submit(chunks=4)
    assert reg.reduce().columns == ["job_id", "job_map", "n", "rep", "result"]
    assert reg.reduce()["result"] == reg.reduce("result + 0 AS r")["r"] == [0, 3, 6, 0, 1, 2]
    assert reg.reduce("sum(result) AS s, count(*) AS k -- by n", by="n").to_pylist() == [
        {"n": 1, "s": 3, "k": 3},
        {"n": 3, "s": 9, "k": 3},
    ]
    assert len(reg.reduce("max(result)", by=["rep", "n"])) == 6
    assert (
        reg.reduce("/* any */ WITH r AS (FROM results) SELECT max(result) FROM r WHERE n = ?", params=[1]).item() == 2
    )
    assert reg.reduce("FROM results SELECT sum(result) * $k", params={"k": 2}).item() == 24
    assert reg.reduce("(SELECT 5) + count(*)").item() == 11
    assert reg.reduce("count(*);").item() == 6


def test_the_average_of_booleans_is_the_share_that_is_true(reg):
    reg.map(lambda n, rep: {"covered": rep < n}, grid(n=[1, 3], rep=range(4)), name="f").submit(chunks=3)
    assert reg.reduce("avg(covered), count(*)", by="n")["avg(covered)"] == [0.25, 0.75]
    assert list(reg.reduce("AVG(covered), mean(rep = 0), avg(rep / 2)").to_pylist()[0].values()) == [0.5, 0.25, 0.75]
    assert reg.reduce("avg(covered) OVER (PARTITION BY rep) AS share")["share"] == [1, 0.5, 0.5, 0] * 2
    assert reg.reduce("avg(rep) FILTER (covered)").item() == 0.75
    reg.export("share.csv", "SELECT avg(covered) AS share FROM results")
    assert pd.read_csv("share.csv")["share"].tolist() == [0.5]
    assert reg.reduce("avg(covered) FILTER (n = 1)").item() == 0.25
    with pytest.raises(RegistryError, match="covered::INT"):
        reg.reduce("stddev(covered)")


def test_the_jobs_table(reg):
    jobs = reg.map(lambda x: 1 / x, [1, 0, 2], name="f")
    jobs.where("x < 2").submit(chunks=1, retries=2).wait()
    done, failed, new = reg.reduce("FROM jobs ORDER BY job_id").to_pylist()
    assert [(row["job_state"], row["job_attempts"]) for row in (done, failed, new)] == [
        ("done", 1),
        ("failed", 3),
        ("new", 0),
    ]
    assert (done["job_host"], done["job_chunk"], done["job_error"]) == (os.uname().nodename, 0, None)
    assert abs(done["job_started"].timestamp() - time.time()) < 300
    assert 0 < done["job_seconds"] < 10
    assert (failed["job_error_kind"], failed["job_error"]) == ("exception", "ZeroDivisionError: division by zero")
    assert f'File "{__file__}"' in failed["job_traceback"]
    assert reg.connect().sql("SELECT count(job_started), max(job_started) > '2020-01-01' FROM jobs").fetchall() == [
        (2, True)
    ]


def test_an_answer_never_drops_failures_silently(reg):
    jobs = reg.map(lambda x: 1 / x, range(5), name="f").submit()
    with pytest.raises(IncompleteError, match=r"(?s)1 of 5 jobs are not done: 1 failed.*x=0.*ZeroDivisionError"):
        reg.reduce("SELECT avg(result) FROM results WHERE x > 0")
    with pytest.raises(IncompleteError, match=r"(?s)Job 0 .*1 / x"):
        list(jobs.results())
    assert list(jobs.results(default=None))[:3] == [None, 1, 0.5]
    assert reg.reduce("count(*)", partial=True).item() == jobs.where("x > 0").reduce("count(*)").item() == 4
    assert reg.reduce("SELECT count(*) AS results FROM jobs WHERE job_map <> 'results'").item() == 5


def test_partial_reads_live_buffers_and_a_subset_waits_for_itself_only(reg, tmp_path):
    def stalls(x):
        # No call is quick enough to share a burst with the one that blocks, and 4 is slow enough for a hand-over.
        time.sleep(0.06 if x == 4 else 0.002)
        while x == 5 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return {"y": x}

    jobs = reg.map(stalls, range(10)).submit(chunks=1, flush_interval=0.1)
    until(lambda: jobs.status().done == 5)
    assert reg.reduce("sum(y)", partial=True).item() == jobs.where("x < 5").reduce("sum(y)").item() == 10
    assert reg.result(3) == {"y": 3}
    assert reg.reduce("SELECT list(x) FROM jobs WHERE job_state = 'running'").item() == [5]
    with pytest.raises(TimeoutError):
        jobs.wait(timeout=0.1)
    (tmp_path / "go").touch()
    assert reg.reduce("sum(y)").item() == 45


@pytest.mark.parametrize(
    ("query", "options", "message"),
    [
        ("sum(", {}, "can't be read"),
        ("sum(result) WHERE x > 0", {}, "full query that starts with SELECT"),
        ("avg(job_seconds)", {}, "table `jobs`"),
        ("sum(reslt)", {}, "Did you mean 'result'"),
        ("count(*)", {"by": "xx"}, "no column 'xx'"),
        ("SELECT 1; DROP VIEW results", {}, "one query"),
        ("SELECT * FROM results", {"by": "x"}, "GROUP BY"),
        ("sum(result) + ?", {}, "parameter"),
        ("FROM nowhere", {}, "nowhere"),
        ("FROM 'https://127.0.0.1/a.parquet'", {}, "httpfs"),
    ],
)
def test_bad_sql_gets_a_clear_error(reg, query, options, message):
    reg.map(lambda x: x, [1], name="f").submit()
    reg.wait()
    with pytest.raises(ValueError, match=message):
        reg.reduce(query, **options)


def test_each_kind_of_value_has_its_sql_type(reg):
    row = {
        "BOOLEAN": np.bool_(True),
        "BIGINT": np.int8(1),
        "HUGEINT": 2**70,
        "DOUBLE": np.float32(0.5),
        "VARCHAR": "007",
        "BLOB": {1, 2},
        "DATE": dt.date(2024, 1, 2),
        "TIME": dt.time(3, 4),
        "TIMESTAMP": dt.datetime(2024, 1, 2),
        "TIMESTAMP WITH TIME ZONE": dt.datetime(2024, 1, 2, tzinfo=dt.timezone(dt.timedelta(hours=2))),
        "INTERVAL": dt.timedelta(days=40, microseconds=1),
        "DECIMAL(38,18)": Decimal("1.25"),
        "BIGINT[]": (1, None),
        "DOUBLE[]": [1, 2.5],
        "HUGEINT[]": np.array([2**64 - 1], "uint64"),
        "VARCHAR[]": np.array(["a"]),
        "INTERVAL[]": [dt.timedelta(1)],
    }
    jobs = returning(reg, [row])
    types = jobs.reduce("SELECT typeof(COLUMNS(* EXCLUDE (job_id, job_map, i))) FROM results").to_pylist()[0]
    assert list(types.values()) == list(row)
    (back,) = jobs.reduce().to_pylist()
    assert all(
        back[name] == (list(value) if name.endswith("[]") else value) for name, value in row.items() if name != "BLOB"
    )


@pytest.mark.parametrize("chunks", [1, 4])
def test_types_that_differ_between_jobs_survive_or_are_named(reg, chunks):
    values = [{"p": None, "l": []}, {"p": 1, "l": ["a"], "big": 1}, {"p": 0.5, "big": 2**70}, {"p": "NA", "f": 1}]
    jobs = returning(reg, values, chunks=chunks)
    with pytest.raises(RegistryError, match=r"'p' has mixed types: int \(job 1\), float \(job 2\), text \(job 3\)"):
        jobs.reduce("avg(p)")
    for query in (None, "count(p)", "max(upper(p))"):
        with pytest.raises(RegistryError, match="mixed types"):
            jobs.reduce(query)
    assert jobs.reduce("l, big")["big"] == [None, 1, 2**70, None]
    assert jobs.reduce("l")["l"] == [[], ["a"], None, None]
    assert jobs.where("i < 3").reduce().columns[3:] == ["p", "l", "big"]
    assert jobs.where("i < 3").reduce()["p"] == [None, 1.0, 0.5]
    jobs.where("i = 3").remove()
    assert sorted(reg.reduce().columns[3:]) == ["big", "l", "p"]


@pytest.mark.parametrize("values", [[2**60 + 1, 0.5], [True, 1], [b"a", "a"], [[1], 1], [[2**60 + 1], [0.5]]])
def test_values_that_one_column_would_change_are_refused(reg, values):
    with pytest.raises(RegistryError, match=r"'result'.*job [01].*job [01]"):
        returning(reg, values).reduce("result")
    assert list(reg.results()) == values


def test_a_path_as_an_argument_is_text_in_sql_and_a_path_in_the_call(reg):
    def kind(file):
        return type(file).__name__

    jobs = reg.map(kind, [Path("a/b.csv"), "a/b.csv", Path("c")], seed=1).submit()
    assert list(jobs.results()) == ["PosixPath", "str", "PosixPath"]
    assert jobs.reduce()["file"] == ["a/b.csv", "a/b.csv", "c"]
    assert list(reg.map(kind, ["a/b.csv", Path("a/b.csv")], seed=1).results()) == ["str", "PosixPath"]


def test_names_of_any_kind(reg):
    names = ["select", 'a"b', "c'd", "e.f", "g h", "ü", "%41", "a-b"]

    def back(**row):
        return {"select": 1, "job_id": 2, "n": 3, "N": 4, "x; DROP": 5}

    with pytest.warns(UserWarning, match="'N' is 'N_2'"):
        table = reg.map(back, {name: [1] for name in names}, name="it's").submit().reduce()
    assert table.columns == ["job_id", "job_map", *names, "result_select", "result_job_id", "n", "N_2", "x; DROP"]
    with pytest.warns(UserWarning, match="suffix"):
        jobs = reg.map(lambda n, N: n - N, {"n": [5], "N": [3]}, name="case").submit()
    assert jobs.reduce("n, N_2, result").to_pylist() == [{"n": 5, "N_2": 3, "result": 2}]
    assert reg["it's"].reduce("SELECT job_map FROM jobs").item() == "it's"


def test_records_and_frames(reg):
    @dataclasses.dataclass
    class Fit:
        i: int
        slope: float

    assert returning(reg, [Fit(7, 0.5)], "records").reduce("result_i, slope").to_pylist() == [
        {"result_i": 7, "slope": 0.5}
    ]
    frames = [pd.DataFrame({"v": [3, 2, 1]}).rename_axis("row"), pd.DataFrame({"v": []}), pl.DataFrame({"w": ["a"]})]
    jobs = returning(reg, frames, "frames")
    assert [tuple(row.values()) for row in jobs.reduce("i, row, v, w").to_pylist()] == [
        (0, 0, 3, None),
        (0, 1, 2, None),
        (0, 2, 1, None),
        (2, None, None, "a"),
    ]
    assert jobs.status().done == 3


@pytest.mark.parametrize("chunks", [1, 6])
def test_keys_that_depend_on_the_data_do_not_become_columns(reg, chunks):
    jobs = reg.map(lambda x: {f"gene{x}": x}, range(1500), name="wide").submit(chunks=chunks, workers=2)
    for query in (None, "sum(gene3)"):
        with pytest.raises(RegistryError, match="more than 1,000 distinct keys"):
            jobs.reduce(query)
    assert jobs.reduce("count(*)").item() == 1500
    reg.sync()
    assert list(jobs.results()) == [{f"gene{x}": x} for x in range(1500)]


def test_large_arguments_are_stored_once_and_still_show_in_results(reg):
    texts = [os.urandom(100_000).hex(), "short"]
    jobs = reg.map(lambda text, rep: len(text), grid(text=texts, rep=range(200)), name="f").submit(chunks=10)
    assert jobs.reduce("bool_and(length(text) = result) AND count(*) = 400").item()
    workers_end()
    assert bytes_stored("reg") < 2 * len(texts[0])


def test_table(reg):
    table = returning(reg, [2**62, 2**62, None]).reduce("sum(result) AS big, sum(i) AS small, '<b>' AS tag")
    assert table.to_pylist() == [{"big": 2**63, "small": 3, "tag": "<b>"}]
    assert (type(table["big"][0]), table.to_arrow()["small"].type) == (int, pa.int64())
    assert (table.to_pandas()["big"][0], table.to_polars()["small"][0], pa.table(table).num_rows) == (2**63, 3, 1)
    assert reg.reduce().to_pandas()["result"][0] == 2**62
    assert "&lt;b&gt;" in table._repr_html_()
    assert str(table).splitlines()[2].split() == [str(2**63), "3", "<b>"]
    with pytest.raises(ValueError, match="1 row and 3 columns"):
        table.item()
    with pytest.raises(KeyError, match="Did you mean 'small'"):
        table["smal"]


@pytest.mark.parametrize("groups", [0, 3, 1001])
@pytest.mark.parametrize(
    "columns",
    [
        "sum(result) AS a, avg(result) AS a, min(job_map) AS m, bool_or(i > 1) AS b",
        "nullif(sum(i), 1) AS a, nullif(avg(i), 2) AS b, nullif(min(i::TEXT), '0') AS c, max(NULL::BOOL) AS d",
        "sum(result) * 9223372036854775807 AS huge, 'nan'::DOUBLE AS gap",
    ],
)
def test_a_summary_is_the_table_that_its_full_query_gives(reg, groups, columns):
    jobs = returning(reg, range(1001)).where("i < ?", [groups])
    short, full = jobs.reduce(columns, by="i"), jobs.reduce(f"SELECT i, {columns} FROM results GROUP BY i ORDER BY i")
    assert len(short) == groups
    assert (repr(short), repr(short.to_pylist())) == (repr(full), repr(full.to_pylist()))
    assert short.to_arrow().schema == full.to_arrow().schema
    pd.testing.assert_frame_equal(short.to_pandas(), full.to_pandas())


def test_duckdb_is_a_modest_guest(reg):
    def setting(name):
        return reg.reduce(f"SELECT current_setting('{name}')").item()

    assert (setting("autoinstall_known_extensions"), setting("threads") <= 4) == (False, True)
    assert not setting("temp_directory").startswith((".", os.getcwd()))
    configure('[duckdb]\nthreads = 1\nmemory = "256MB"')
    assert (setting("threads"), setting("memory_limit")) == (1, "256.0 MiB")


@pytest.mark.parametrize("folder", ["a[1]", 'x=1/it\'s "ü" $HOME *?', "-a\\b\nc"])
def test_any_folder_name_works_and_a_registry_can_be_moved(folder):
    Registry("a1").map(abs, [1000]).submit().wait()
    assert Registry(folder).map(abs, [-1, -2]).submit().reduce().to_pylist()[1]["result"] == 2
    os.rename(folder, "moved")
    assert Registry("moved").map(abs, [-1, -2, -3]).submit().reduce("sum(result)").item() == 6


def test_an_ordered_sum_of_floats_is_the_same_for_any_chunks():
    values = [(-1) ** n * 10.0 ** (n % 23) / 3 for n in range(3000)]
    totals = {
        returning(Registry(f"r{n}"), values, chunks=n).reduce("sum(result ORDER BY job_id)").item() for n in (1, 9)
    }
    assert totals == {list(itertools.accumulate(values))[-1]}


def test_a_chained_map_does_not_rename_the_first_maps_columns(reg):
    first = reg.map(lambda x: {"score": x / 2}, [2, 4], name="fit").submit()
    reg.map(lambda x, score: {"score": -score}, first.reduce(), name="post").submit()
    assert reg["fit"].reduce("sum(score)").item() == 3
    assert reg.reduce("sum(result_score) AS other", by="job_map")["other"] == [None, -3]
    assert reg["post"].reduce("sum(argument_score)").item() == 3


def test_frames_keep_their_labels_and_wide_ones_their_rows(reg):
    jobs = returning(reg, [pd.DataFrame({"b": [1.5]}, index=["slope"])], "labels")
    assert jobs.reduce('"index", b').to_pylist() == [{"index": "slope", "b": 1.5}]
    frames = [pa.table({f"{n}-{column}": [1, 2, 3] for column in range(400)}) for n in range(3)]
    assert returning(reg, frames, "wide").reduce("count(*)").item() == 9


def test_numpy_parameters_and_a_cursor_that_outlives_its_connection(reg):
    reg.map(lambda x: x, range(5)).submit().wait()
    assert len(reg.where("x > ? AND ?", [np.int64(2), np.bool_(True)])) == 2
    assert reg.connect().cursor().execute("SELECT sum(result) FROM results").fetchall() == [(10,)]
