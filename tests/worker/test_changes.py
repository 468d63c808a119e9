"""What calls change is named, and what they only read is not."""

from support import run_script, write_script

PRELUDE = """
import collections, functools, itertools, logging, random, re, threading, warnings
import networkx as nx, numpy as np, pandas as pd, polars as pl, pyarrow as pa, scipy.sparse, xarray as xr
from registry import Registry
xr.Dataset({"t": ("day", [1.0, 2.0])}).to_netcdf("t.nc", engine="scipy")
def opened():
    return xr.open_dataset("t.nc", engine="scipy")
def named(fn, **const):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(Registry("reg").map(fn, range(3), const=const).submit(workers=1, chunks=1).results())
    found = (re.search("changed the (.*), so a result", str(item.message)) for item in caught)
    print(*sorted(match[1] for match in found if match), sep="\\n")
"""


def test_what_calls_change_is_named():
    """Each change shows after every call, since a slow look may be the only one."""
    write_script("SEEN = []\nSAME = [1]\ndef note(x): SEEN.append(x + SAME[0])", "helpers.py")
    script = """
import helpers
COUNT, LARGE, SHUFFLED, GRAPH = 0, np.zeros(200_000), np.arange(200_000.0), nx.path_graph(3)
ASSIGNED, SCALED, FRAME, NESTED = opened(), opened(), pd.DataFrame({"a": [1]}), collections.defaultdict(list)
class Tally:
    total = 0
    def add(self, x):
        Tally.total += 1
def make():
    calls = 0
    def change(x, weights, memo={}):
        global COUNT, MADE
        nonlocal calls
        COUNT, MADE, calls, memo[x] = COUNT + 1, x, calls + 1, x
        LARGE[77] = weights[-1] = ASSIGNED.t[0] = FRAME.loc[0, "a"] = 5
        SCALED.t.values[:] *= 2
        SHUFFLED[[0, x + 1]] = SHUFFLED[[x + 1, 0]]
        GRAPH.add_node(10), NESTED["a"].append(x), Tally().add(x), helpers.note(x)
    return change
named(make(), weights=np.ones(200_000))
"""
    names = "ASSIGNED COUNT FRAME GRAPH LARGE MADE NESTED SCALED SHUFFLED helpers.SEEN"
    assert run_script(PRELUDE + script).splitlines() == [
        "attribute Tally.total",
        "const 'weights'",
        "default memo of change",
        *(f"global {name}" for name in names.split()),
        "variable calls of change",
    ]


def test_what_calls_only_read_is_not_named():
    script = """
from random import gauss
def things():
    return {
        "graph": nx.path_graph(4),
        "opened": opened(),
        "array": xr.DataArray([1.0, 2.0], coords={"x": [3, 4]}),
        "table": pa.table({"a": [[1.0], None], "b": ["x", "y"]}),
        "answer": Registry("other").map(abs, [1]).submit(workers=1).wait() and Registry("other").reduce("count(*)"),
        "frame": pd.DataFrame({"a": ["x", "y"], "b": [1, 2]}),
        "polars": pl.DataFrame({"a": [1, 2]}),
        "masked": np.ma.masked_less([1.0, 2.0], 2),
        "sparse": scipy.sparse.csr_array(np.arange(250_000.0).reshape(500, 500))[:, np.arange(500)[::-1]],
    }
THINGS, LOG, NAN, PATTERN = things(), logging.getLogger("study"), float("nan"), re.compile("a")
@functools.cache
def square(x):
    return x * x
def read(x, given):
    for it in (THINGS, given):
        nx.shortest_path(it["graph"], 0, 3), it["graph"].degree[0], list(it["graph"].edges), it["graph"].nodes[0]
        it["opened"].t.values, it["opened"].attrs, it["opened"].t.encoding, it["opened"].mean()
        it["array"].sel(x=3), it["array"].attrs, it["array"].dt if x > 5 else it["array"].indexes
        it["table"].to_pandas(), it["table"].schema, it["table"]["a"].null_count, it["answer"].to_arrow()
        it["frame"].groupby("a").b.sum(), it["polars"]["a"].sum(), it["masked"].filled(), it["sparse"].max()
    LOG.info("%s", [square(x), NAN, PATTERN.match("a"), gauss(0, 1), np.random.rand()])
named(read, given=things())
"""
    assert run_script(PRELUDE + script) == ""
