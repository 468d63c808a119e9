"""The programs that are timed, each as a whole process, from its first import to its checked answer.

Every peer runs with two workers and its default settings, as its documentation advises.
"""

from typing import NamedTuple

from bench import compared

OURS, POOL = "batch-registry", "Pool.map"


class Work(NamedTuple):
    function: str
    arguments: str  # for map, with N jobs
    reduce: str  # SQL
    total: str  # the same over `values`, in Python
    expected: str
    options: str = ""
    pool_call: str = ""  # if it is not `map` over the same arguments


_LISTS = "list(range(N)), [i / 2 for i in range(N)], [i % 7 for i in range(N)]"


def _slow(statement, head=""):
    function = f"{head}def f(x):\n    {statement}\n    return 2 * x"
    return Work(function, "range(N)", "sum(result)", "sum(values)", "N * (N - 1)")


WORK = {
    "double": Work("def f(x):\n    return 2 * x", "range(N)", "sum(result)", "sum(values)", "N * (N - 1)"),
    # Each of these three takes about a millisecond.
    "sum": _slow("sum(range(80_000))"),
    "hash": _slow("hashlib.sha256(DATA).digest()", "import hashlib\nDATA = bytes(1_200_000)\n"),
    "list": _slow("[i * i for i in range(25_000)]"),
    "several": Work(
        "def f(a, b, c):\n    return {'total': a + c, 'scaled': b * c, 'is_odd': a % 2 == 1}",
        _LISTS,
        "sum(total) + sum(is_odd::INT)",
        "sum(value['total'] + value['is_odd'] for value in values)",
        "N * (N - 1) // 2 + N // 7 * 21 + sum(range(N % 7)) + N // 2",
        pool_call=f"starmap(f, zip({_LISTS}))",
    ),
    "grid": Work(
        "def f(a, b, c):\n    return {'total': a + c, 'scaled': b * c, 'is_odd': a % 2 == 1}",
        "grid(a=range(N // 1000), b=[i / 2 for i in range(100)], c=range(10))",
        "sum(total)",
        "sum(value['total'] for value in values)",
        "N * (N // 1000 - 1) // 2 + N // 10 * 45",
        pool_call="starmap(f, product(range(N // 1000), [i / 2 for i in range(100)], range(10)))",
    ),
    "tuples": Work(
        "def f(a, b, c):\n    return a + c, b * c",
        _LISTS,
        "sum(result[1])",
        "sum(value[0] for value in values)",
        "N * (N - 1) // 2 + N // 7 * 21 + sum(range(N % 7))",
        pool_call=f"starmap(f, zip({_LISTS}))",
    ),
    "strings": Work(
        "def f(name):\n    return name.upper()",
        "[f'gene{i:08}' for i in range(N)]",
        "sum(length(result))",
        "sum(map(len, values))",
        "12 * N",
    ),
    "arrays": Work(
        "import numpy\ndef f(x):\n    return numpy.full(100, float(x))",
        "range(N)",
        "sum(list_sum(result))",
        "sum(value.sum() for value in values)",
        "50 * N * (N - 1)",
    ),
    # Pool has no seeding, so there the function seeds itself.
    "seeded": Work(
        "import random\ndef f(x):\n    if not IS_OURS:\n        random.seed(x)\n    return int(random.random() < 2)",
        "range(N)",
        "sum(result)",
        "sum(values)",
        "N",
        ", seed=1",
    ),
}

TOOLS = {
    "batch-registry": """
from registry import Registry, grid
reg = Registry("store")
reg.map(f, {arguments}{options})
reg.submit(chunks=CHUNKS, workers=2)
answer = reg.reduce("{reduce}").item()
""",
    "Pool.map": """
import multiprocessing
from itertools import product
with multiprocessing.get_context("fork").Pool(2) as pool:
    values = pool.{pool_call}
answer = {total}
""",
    "joblib": """
from joblib import Parallel, delayed
values = Parallel(n_jobs=2)(delayed(f)(x) for x in {arguments})
answer = {total}
""",
    "joblib.Memory": """
from joblib import Memory, Parallel, delayed
cached = Memory("store", verbose=0).cache(f)
values = Parallel(n_jobs=2)(delayed(cached)(x) for x in {arguments})
answer = {total}
""",
    "pipefunc": """
from concurrent.futures import ProcessPoolExecutor
from pipefunc import PipeFunc, Pipeline
if __name__ != "__main__":
    raise SystemExit
pipeline = Pipeline([PipeFunc(f, output_name="y", mapspec="x[i] -> y[i]")])
with ProcessPoolExecutor(2) as executor:
    done = pipeline.map({{"x": list({arguments})}}, run_folder="store", executor=executor, show_progress=False)
values = done["y"].output
answer = {total}
""",
    "dask.bag": """
import dask, dask.bag, dask.dataframe
dask.config.set({{"scheduler": "processes", "num_workers": 2, "multiprocessing.context": "fork"}})
rows = dask.bag.range(N, npartitions=CHUNKS).map(lambda x: (x, f(x)))
rows.to_dataframe(meta={{"x": "int64", "y": "int64"}}).to_parquet("store")
answer = dask.dataframe.read_parquet("store")["y"].sum().compute(scheduler="threads")
""",
}


def program(tool, work, jobs, chunks=300):
    spec = WORK[work]
    spec = spec._replace(pool_call=spec.pool_call or f"map(f, {spec.arguments})")
    head = f"N, CHUNKS, IS_OURS = {jobs}, {chunks}, {tool == 'batch-registry'}\n{spec.function}\n"
    return f"{head}{TOOLS[tool].format(**spec._asdict())}assert answer == {spec.expected}, answer\n"


def timer(bench, tool, work, jobs, chunks=300):
    return bench.timer(program(tool, work, jobs, chunks), tool)


def against_pool(bench, label, work, jobs, target=None, chunks=300):
    compared(label, *bench.in_turn(timer(bench, OURS, work, jobs, chunks), timer(bench, POOL, work, jobs)), target)
