"""Rewritten queries against DuckDB alone, and, where there is NaN, against Python."""

import math
import operator
import random

import duckdb
import pyarrow as pa
import pytest

from registry import Registry

NAN = math.nan
SIZE = 24
OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def draw_rows(seed, odd):
    rng = random.Random(seed)

    def number():
        return rng.choice(odd) if rng.random() < 0.3 else rng.randrange(-400, 400) / 4

    return [{"i": i, "g": i % 3, "x": number(), "y": number(), "s": rng.choice("abc")} for i in range(SIZE)]


PLAIN = draw_rows(1, [None, 0.0, 1.0])
ODD = draw_rows(2, [NAN, NAN, None, math.inf])
ODD[2::3] = [{**row, "y": NAN} for row in ODD[2::3]]  # a group with nothing else


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    reg = Registry(tmp_path_factory.mktemp("order"))
    for name, rows in {"plain": PLAIN, "odd": ODD}.items():
        arguments = {key: [row[key] for row in rows] for key in "igx"}
        reg.map(lambda i, g, x, rows: {key: rows[i][key] for key in "ys"}, arguments, const={"rows": rows}, name=name)
    reg.map(lambda i: {"v": [NAN, 1, 2.5][i], "m": {"loss": [NAN, 1.0, 2.5][i]}}, range(3), name="opened")
    reg.submit(workers=1).wait()
    return reg


def rows_of(table):
    return [tuple(row.values()) for row in table.to_pylist()]


def number(rng, depth=2):
    if not depth or rng.random() < 0.3:
        return rng.choice(["x", "y", "i", "g", "t.x", "2", "-7.5"])
    form = rng.choice(["({} + {})", "({} * {})", "greatest({}, {})", "least({}, {})", "coalesce({}, {})", "abs({})"])
    return form.format(number(rng, depth - 1), number(rng, depth - 1))


def condition(rng):
    a, b, c, sign = number(rng), number(rng), number(rng, 1), rng.choice([*OPERATORS, "=", "<>"])
    forms = [f"{a} {sign} {b}", f"NOT {a} {sign} {b}", f"{a} BETWEEN {b} AND {c}", f"{a} NOT BETWEEN {b} AND {c}"]
    forms += [f"s {sign} 'b'", f"{a} {sign} (SELECT median(u.y) FROM plain u WHERE u.g = t.g)"]
    forms += [f"{a} {sign} {word} (SELECT y FROM plain WHERE i < {rng.randrange(4)})" for word in ("ANY", "ALL")]
    return rng.choice(forms)


SHAPES = [
    "SELECT i, {test}, {a} FROM plain t WHERE {other} ORDER BY {b} + x {way}, i",
    "SELECT -y AS x, i FROM plain t ORDER BY x {way}, 2 LIMIT 7 OFFSET 1",
    "SELECT g, max({a}), min({b}), count(*) FILTER ({test}), x.max() FROM plain t GROUP BY g ORDER BY 2 {way}, g",
    "SELECT {test}, x + 1, sum(y) AS y FROM plain t GROUP BY ALL ORDER BY ALL {way}",
    "SELECT x > y, max(s) FROM plain t GROUP BY x > y HAVING sum(i) >= min(g) ORDER BY x > y {way}",
    "SELECT s, sum(x) AS x FROM plain t GROUP BY s ORDER BY x {way}, s",
    "SELECT x + 1, count(*) FROM plain t GROUP BY ALL ORDER BY x + 1 {way}",
    "SELECT g AS h, s, max(x) FROM plain t GROUP BY ALL ORDER BY t.s {way}, min(y) {way}, g {way} LIMIT 8",
    "SELECT DISTINCT g, x > 0 AS up, round(y / 90) FROM plain t ORDER BY 3 {way}, up {way}, g",
    "SELECT DISTINCT ON (g) g, i FROM plain t ORDER BY g, y {way}, i",
    "SELECT i, rank() OVER w, max({a}) OVER w FROM plain t WINDOW w AS (PARTITION BY g ORDER BY y {way}) ORDER BY i",
    "SELECT i, sum(g) OVER (ORDER BY x RANGE 20 PRECEDING) FROM plain t QUALIFY x < max(y) OVER () ORDER BY i",
    "SELECT list(i ORDER BY x {way}, i), list(DISTINCT g ORDER BY g {way}), max(y, 3), arg_min(y, y, 2) FROM plain t",
    "SELECT median({a}), quantile_cont(x, [0.25, 0.5]), list_max(list({b})), max(COLUMNS('^[xy]$')) FROM plain t",
    "SELECT x, i FROM plain t WHERE {test} UNION ALL SELECT y, -i FROM plain ORDER BY x {way}, 2 LIMIT 9",
    "WITH c AS (SELECT x, y, i FROM plain t WHERE {test}) FROM c ORDER BY 2 {way}, x + i, i LIMIT 5",
    "WITH c AS (SELECT x, y, i FROM plain) SELECT * REPLACE (-x AS x) FROM c ORDER BY x {way}, i",
    "WITH c AS (SELECT x, y, i FROM plain) SELECT DISTINCT * FROM c ORDER BY ALL {way}",
    "WITH c AS (SELECT x, i FROM plain) SELECT a.* FROM c a JOIN c b ON a.x > b.x + 120 ORDER BY x {way}, b.i, a.i",
    "WITH c AS (SELECT x, i FROM plain) SELECT c.* FROM c JOIN plain USING (i) ORDER BY y {way}, i",
    "SELECT a.x, a.i FROM plain a ASOF JOIN plain b ON a.x >= b.y ORDER BY x {way}, i",
    "SELECT unnest([x, y]) AS v, i FROM plain t ORDER BY v {way}, s, i",
    "SELECT greatest(*COLUMNS('^[xy]$')) AS top, list_filter([x, y], lambda v: v > g) FROM plain t ORDER BY i",
    "FROM (PIVOT (SELECT g, s, x FROM plain) ON s IN ('a', 'b') USING max(x), min(x)) ORDER BY 2 {way}, g",
]


@pytest.mark.parametrize("seed", range(2 * len(SHAPES)))
def test_without_nan_answers_are_duckdbs(study, seed):
    rng = random.Random(seed)
    way = rng.choice(["", "NULLS FIRST", "DESC NULLS FIRST"]) if seed < len(SHAPES) else "DESC"
    parts = {"a": number(rng), "b": number(rng), "test": condition(rng), "other": condition(rng), "way": way}
    sql = SHAPES[seed % len(SHAPES)].format(**parts)
    with duckdb.connect() as alone:
        alone.register("plain", pa.Table.from_pylist(PLAIN))
        expected = alone.sql(sql)
        names, rows = expected.columns, expected.fetchall()
    answer = study.reduce(sql)
    assert rows_of(answer) == rows, sql
    assert answer.columns == names, sql


def is_number(value):
    return value is not None and not math.isnan(value)


def ranked(name, *, reverse):
    """Of `i`: by the value, then by `i`, with NaN and None last."""
    numbers = sorted((row for row in ODD if is_number(row[name])), key=lambda row: row[name], reverse=reverse)
    return [row["i"] for row in numbers + [row for row in ODD if not is_number(row[name])]]


@pytest.mark.parametrize("sign", OPERATORS)
def test_comparisons_with_nan_are_pythons(study, sign):
    holds, jobs = OPERATORS[sign], study["odd"]
    known = [row for row in ODD if None not in (row["x"], row["y"])]
    some = [row["y"] for row in known if row["g"] == 0]
    expected = {
        f"x {sign} y": lambda x, y: holds(x, y),
        f"NOT x {sign} y": lambda x, y: not holds(x, y),
        f"x - x {sign} 0": lambda x, y: holds(x - x, 0),
        f"x {sign} $nan": lambda x, y: False,
        "0 BETWEEN x AND y": lambda x, y: x <= 0 <= y,
        "x NOT BETWEEN 0 AND y": lambda x, y: not 0 <= x <= y,
        f"x {sign} ANY (SELECT y FROM known WHERE g = 0)": lambda x, y: any(holds(x, v) for v in some),
        f"x {sign} ALL (SELECT y FROM known WHERE g = 2)": lambda x, y: False,
        f"x {sign} ALL (SELECT 3)": lambda x, y: holds(x, 3),
    }
    sql = f"WITH known AS (FROM odd WHERE x + y IS NOT NULL) SELECT {', '.join(expected)} FROM known ORDER BY i"
    right = [tuple(test(row["x"], row["y"]) for test in expected.values()) for row in known]
    assert rows_of(jobs.reduce(sql, params={"nan": NAN})) == right
    assert jobs.where(f"x {sign} y").reduce("i")["i"] == [row["i"] for row in known if holds(row["x"], row["y"])]
    assert jobs.reduce(f"count(x {sign} y)").item() == len(known)


def test_nan_wins_nothing(study):
    jobs = study["odd"]
    for g, *answers in rows_of(
        jobs.reduce("max(y), y.max(), list_max(list(y)), min(y), max_by(y, y), argmin(y, y), max(y, 30)", by="g")
    ):
        numbers = sorted((row["y"] for row in ODD if row["g"] == g and is_number(row["y"])), reverse=True)
        top, bottom = max(numbers, default=None), min(numbers, default=None)
        assert answers == [top, top, top, bottom, top, bottom, numbers or None]
    tops = [max(filter(is_number, (row["x"], row["y"])), default=None) for row in ODD]
    assert jobs.reduce("greatest(x, y) AS top")["top"] == tops
    assert jobs.reduce("max(y) OVER (PARTITION BY i) AS y")["y"] == [r["y"] if is_number(r["y"]) else None for r in ODD]


@pytest.mark.parametrize("way", ["ASC", "DESC"])
def test_nan_sorts_as_null(study, way):
    expected = ranked("x", reverse=way == "DESC")
    queries = [
        "SELECT i FROM odd ORDER BY x {}, i",
        "SELECT i, x * 2 AS y FROM odd ORDER BY y {}, i",
        "SELECT x, i FROM odd ORDER BY 1 {}, 2",
        "SELECT i FROM odd ORDER BY row_number() OVER (ORDER BY x {}, i)",
        "SELECT unnest(list(i ORDER BY x {}, i)) AS i FROM odd",
    ]
    if way == "DESC":
        queries += [
            "FROM (SELECT x, i FROM odd) ORDER BY 1 {}, i",
            "SELECT a.* FROM odd a JOIN odd b USING (i) ORDER BY x {}, i",
            "SELECT x, i FROM odd WHERE g = 0 UNION SELECT x, i FROM odd ORDER BY x {}, i",
        ]
    for query in queries:
        assert study.reduce(query.format(way))["i"] == expected, query


def test_equality_grouping_and_connect_keep_nan(study):
    count = sum(row["y"] is not None and math.isnan(row["y"]) for row in ODD)
    jobs = study["odd"]
    assert len(jobs.where("y = 'nan'::DOUBLE")) == count
    assert [n for y, n in rows_of(jobs.reduce("count(*)", by="y")) if y != y] == [count]
    assert math.isnan(jobs.connect().sql("SELECT max(y) FROM results").fetchall()[0][0])


def test_nan_loses_in_fields_and_stages(study):
    jobs = study["opened"]
    assert jobs.reduce("arg_max(i, m.loss)").item() == 2
    assert jobs.reduce("SELECT i FROM results ORDER BY m.loss DESC")["i"] == [2, 1, 0]
    best = study.map(lambda v: v, jobs.select("SELECT v FROM results ORDER BY v DESC LIMIT 2"), name="best")
    assert list(best.submit(workers=1, unattended=False).results()) == [2.5, 1]
