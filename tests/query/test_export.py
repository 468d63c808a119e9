import csv
import datetime as dt
import json
import math
import os
import sys
from decimal import Decimal
from pathlib import Path

import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import configure, run_script

from registry import IncompleteError, RegistryError

FLOATS = [0.1 + 0.2, 1.0, -0.0, 1e22, 5e-324, sys.float_info.max, math.inf, -math.inf, math.nan, None]
TEXTS = [
    "",
    None,
    'say "hi", twice',
    "two\nlines\r\n",
    "back\\slash",
    "日本語 🙂",
    "\x00\x1b\x9b\u2028",
    "NULL",
    " ",
    "7",
]
ODD = """SELECT 170141183460469231731687303715884105727::HUGEINT AS huge, 1.10 AS exact, true AS flag,
    '\\x00\\xFF'::BLOB AS raw, [1.5, 'nan'::DOUBLE, NULL] AS items, {'k': [2::HUGEINT]} AS nested,
    TIMESTAMPTZ '2024-02-29 01:02:03.000004+00' AS moment, INTERVAL '-1.5 seconds' AS span, INTERVAL 1 MONTH AS month"""


def json_lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in Path(path).read_text().splitlines()]


def csv_rows(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))


def test_results_come_back_exactly_from_each_format(reg):
    jobs = reg.map(lambda i: {"x": FLOATS[i], "s": TEXTS[i], "k": 2**62 + i}, range(10)).submit(1)
    for name in ("out.parquet", "out.csv", "out.jsonl"):
        jobs.export(name)
    expected = {"x": FLOATS, "s": TEXTS, "k": [2**62 + i for i in range(10)]}
    for frame in (polars.read_parquet("out.parquet"), polars.read_csv("out.csv")):
        assert frame.columns == ["job_id", "job_map", "i", "x", "s", "k"]
        assert repr(frame.select("x", "s", "k").to_dict(as_series=False)) == repr(expected)
    expected["x"] = [*FLOATS[:6], "Infinity", "-Infinity", "NaN", None]
    assert repr({name: [row[name] for row in json_lines("out.jsonl")] for name in expected}) == repr(expected)


def test_values_that_json_and_csv_have_no_type_for(reg):
    reg.export("out.jsonl", ODD)
    reg.export("out.csv", ODD)
    moment = "2024-02-29T01:02:03.000004+00:00"
    assert [list(row.values()) for row in json_lines("out.jsonl")] == [
        [2**127 - 1, 1.1, True, "\\x00ff", [1.5, "NaN", None], {"k": [2]}, moment, -1.5, "P1M0DT0S"]
    ]
    assert csv_rows("out.csv")[1:] == [
        [str(2**127 - 1), "1.10", "true", "\\x00ff", '[1.5, "NaN", null]', '{"k": [2]}', moment, "-1.5", "P1M0DT0S"]
    ]


def test_parquet_has_only_plain_types(reg):
    query = """SELECT sum(range) AS total, [sum(range)] AS totals, {'n': sum(range)} AS boxed, 'a'::ENUM('a') AS level,
        INTERVAL 90 MINUTE AS span, [1, 2]::INT[2] AS pair, 1 AS total FROM range(5)"""
    reg.export("out.parquet", query)
    assert polars.read_parquet_schema("out.parquet") == {
        "total": polars.Int64,
        "totals": polars.List(polars.Int64),
        "boxed": polars.Struct({"n": polars.Int64}),
        "level": polars.String,
        "span": polars.Duration("us"),
        "pair": polars.List(polars.Int32),
        "total_6": polars.Int32,
    }
    assert polars.read_parquet("out.parquet").rows() == [(10, [10], {"n": 10}, "a", dt.timedelta(hours=1.5), [1, 2], 1)]


def test_a_late_integer_past_64_bits_widens_only_its_column(reg):
    reg.export("out.parquet", "SELECT range::HUGEINT AS small, small * 1000000000000000 AS large FROM range(10000)")
    table = pq.read_table("out.parquet")
    assert table.schema.types == [pa.int64(), pa.decimal128(38, 0)]
    assert table["large"].to_pylist() == [Decimal(n * 10**15) for n in range(10000)]


def test_formulas_are_escaped_in_cells_and_headers_unless_verbatim(reg):
    formulas, plain = ["=1+1", "+A1", "-1+2", "@SUM(A1)", "\t=1", " =1"], ["-5", "+1.5e3", "-", "a=b", "'quoted"]
    listed = ", ".join(f"$${text}$$" for text in formulas + plain)
    query = f'SELECT unnest([{listed}]) AS "=name", -1 AS number'
    with pytest.warns(UserWarning, match="7 texts .* verbatim=True"):
        reg.export("safe.csv", query)
    reg.export("raw.csv", query, verbatim=True)
    assert [row[0] for row in csv_rows("safe.csv")] == ["'" + text for text in ["=name", *formulas]] + plain
    assert csv_rows("raw.csv") == [["=name", "number"], *([text, "-1"] for text in formulas + plain)]


def test_no_rows_and_a_lone_null(reg):
    for name in ("out.parquet", "out.csv", "out.jsonl"):
        reg.export(name, "SELECT 1 AS a WHERE false")
    assert pq.read_table("out.parquet").to_pydict() == {"a": []}
    assert (csv_rows("out.csv"), json_lines("out.jsonl")) == ([["a"]], [])
    reg.export("out.csv", "SELECT unnest([1, NULL, 3]) AS a")
    assert csv_rows("out.csv") == [["a"], ["1"], [""], ["3"]]


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.jsonl"])
def test_a_query_that_fails_midway_leaves_the_old_file(reg, name):
    Path(name).write_text("old")
    with pytest.raises(RegistryError, match="too far"):
        reg.export(name, "SELECT CASE WHEN range < 500000 THEN range ELSE error('too far') END FROM range(600000)")
    assert Path(name).read_text() == "old"
    assert sorted(os.listdir()) == [name, "reg"]


def test_what_parquet_cannot_hold_is_refused_by_name(reg):
    with pytest.raises(RegistryError, match=r"'span' .* Cast it"):
        reg.export("out.parquet", "SELECT INTERVAL 1 MONTH AS span")


def test_the_path_is_checked_before_the_jobs(reg):
    reg.map(abs, [1])
    os.mkdir("folder.csv")
    for path, advice in [
        ("a.xlsx", "ending"),
        ("no/a.csv", "no folder"),
        ("folder.csv", "folder"),
        ("s3://a.csv", "URL"),
    ]:
        with pytest.raises(ValueError, match=advice):
            reg.export(path)
    with pytest.raises(IncompleteError):
        reg.export("out.csv")
    assert not os.path.exists("out.csv")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl"])
def test_memory_stays_well_below_the_size_of_the_answer(name):
    configure('[duckdb]\nmemory = "100MB"\nthreads = 1')
    script = """
        import re, sys
        from registry import Registry

        for rows in (10, 300_000):
            Registry("reg").export(sys.argv[1], f"SELECT repeat('x', 1000) || range AS text FROM range({rows})")
            print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    before, after = map(int, run_script(script, name).split())
    scan = polars.scan_parquet(name) if name.endswith("parquet") else polars.scan_ndjson(name)
    assert scan.select(polars.len()).collect().item() == 300_000
    os.remove(name)
    assert after - before < 150_000  # kB, for an answer of 300 MB
