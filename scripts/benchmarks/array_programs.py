"""Programs that take whole arrays. Each writes its arguments and results to Parquet, and sums them from there."""

from typing import NamedTuple


class Work(NamedTuple):
    function: str
    arguments: str  # for map
    reduce: str
    scan: str  # the same three for Polars
    columns: str
    total: str
    expected: str


def _mapped(names, returned, dtype):
    """Polars' way to give NumPy several columns, and to let it stream."""
    call = f"lambda columns: {returned}(f(*(column.to_numpy() for column in columns)))"
    return f"pl.map_batches({names}, {call}, return_dtype={dtype}, is_elementwise=True)"


_RANGE = "pl.LazyFrame().select(x=pl.int_range(N))"
_ROOTS = "4 / 3 * N**1.5 - N**0.5"  # by Euler and Maclaurin, to within 0.42

WORK = {
    "roots": Work(
        "def f(x):\n    return np.sqrt(x) * 2",
        "range(N)",
        "sum(result)",
        _RANGE,
        "result=pl.col('x').map_batches(lambda x: f(x.to_numpy()), return_dtype=pl.Float64, is_elementwise=True)",
        "pl.col('result').sum()",
        _ROOTS,
    ),
    "flags": Work("def f(x):\n    return x % 3 == 0", "range(N)", "sum(result::INT)", "", "", "", "(N + 2) // 3"),
    "text": Work(
        "def f(name):\n    return [each.upper() for each in name]",
        "'../text.parquet'",
        "sum(length(result))",
        "pl.scan_parquet('../text.parquet')",
        "result=" + _mapped(["name"], "pl.Series", "pl.String"),
        "pl.col('result').str.len_chars().sum()",
        "12 * N",
    ),
    "several": Work(
        "def f(a, b, c):\n    return a * b + c",
        "'../several.parquet'",
        "sum(result)",
        "pl.scan_parquet('../several.parquet')",
        "result=" + _mapped(["a", "b", "c"], "pl.Series", "pl.Float64"),
        "pl.col('result').sum()",
        "N * (N - 1) / 4 + N * 4.5",
    ),
    "random": Work(
        "def f(a, b, c):\n    return a * b + c",
        "'../random.parquet'",
        "sum(result)",
        "pl.scan_parquet('../random.parquet')",
        "result=" + _mapped(["a", "b", "c"], "pl.Series", "pl.Float64"),
        "pl.col('result').sum()",
        "float(open('../random.sum').read())",
    ),
    "dicts": Work(
        "def f(x):\n    return {'root': np.sqrt(x) * 2, 'rest': x % 7, 'is_odd': x % 2 == 1}",
        "range(N)",
        "sum(root)",
        _RANGE,
        _mapped(
            ["x"],
            "(lambda columns: pl.DataFrame(columns).to_struct())",
            "pl.Struct({'root': pl.Float64, 'rest': pl.Int64, 'is_odd': pl.Boolean})",
        )
        + ".struct.unnest()",
        "pl.col('root').sum()",
        _ROOTS,
    ),
}

INPUT_FILES = """
import numpy as np, pyarrow as pa, pyarrow.parquet as pq
rows = np.arange({several})
pq.write_table(pa.table({{"a": rows, "b": np.full(len(rows), 0.5), "c": rows % 10}}), "several.parquet")
a, b, c = np.random.default_rng(0).random((3, {several}))
pq.write_table(pa.table({{"a": a, "b": b, "c": c}}), "random.parquet")
open("random.sum", "w").write(str((a * b + c).sum()))
pq.write_table(pa.table({{"name": [f"gene{{row:08}}" for row in range({text})]}}), "text.parquet")
"""

OURS, POLARS = "batch-registry", "Polars"

TOOLS = {
    OURS: """
from registry import Registry
reg = Registry("store")
reg.map(f, {arguments}, batch=True)
reg.submit(chunks=300, workers=2)
answer = reg.reduce("{reduce}").item()
""",
    POLARS: """
import polars as pl
{scan}.with_columns({columns}).sink_parquet("out.parquet")
answer = pl.scan_parquet("out.parquet").select({total}).collect(engine="streaming").item()
""",
    # The rest do only the work "roots".
    "DuckDB": """
import duckdb, pyarrow as pa
duckdb.create_function("f", lambda x: pa.array(f(x.to_numpy())), ["BIGINT"], "DOUBLE", type="arrow")
duckdb.sql(f"COPY (SELECT range AS x, f(range) AS result FROM range({{N}})) TO 'out.parquet'")
answer = duckdb.sql("SELECT sum(result) FROM 'out.parquet'").fetchall()[0][0]
""",
    "NumPy in a Pool, with tuned and synced Parquet": """
import multiprocessing, os
import pyarrow as pa, pyarrow.parquet as pq
def chunk(number):
    x = np.arange(N * number // 300, N * (number + 1) // 300)
    columns = [pa.Array.from_buffers(pa.from_numpy_dtype(c.dtype), len(c), [None, pa.py_buffer(c)]) for c in (x, f(x))]
    with open(f"{{number}}.parquet", "wb") as file:
        options = dict(use_dictionary=False, compression="none", column_encoding={{"x": "DELTA_BINARY_PACKED"}})
        pq.write_table(pa.Table.from_arrays(columns, ["x", "result"]), file, **options)
        file.flush()
        os.fsync(file.fileno())
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(chunk, range(300))
import duckdb
answer = duckdb.sql("SELECT sum(result) FROM '*.parquet'").fetchall()[0][0]
""",
    "NumPy in a Pool, storing nothing": """
import multiprocessing
def chunk(number):
    return f(np.arange(N * number // 300, N * (number + 1) // 300)).sum()
with multiprocessing.get_context("fork").Pool(2) as pool:
    answer = sum(pool.map(chunk, range(300)))
""",
}

BAD_ROWS = """
import numpy as np
from registry import Registry
def f(x, bad):
    if any((x == row).any() for row in {checked}) and bad:
        raise ValueError("a bad row")
    return np.sqrt(x) * 2
reg = Registry("store")
reg.map(f, range(10**7), const={{"bad": {bad}}}, batch=True)
status = reg.submit(chunks=300, workers=2).wait()
assert (status.done, status.failed) == (10**7 - 3 * {bad}, 3 * {bad})
assert reg.reduce("sum(result)", partial=True).item() > 4e10
"""


def program(tool, work, rows):
    spec = WORK[work]
    head = f"import math, numpy as np\nN = {rows}\n{spec.function}\n"
    check = f"assert math.isclose(answer, {spec.expected}, rel_tol=1e-10, abs_tol=0.5), answer\n"
    return head + TOOLS[tool].format(**spec._asdict()) + check
