"""What reading into values costs."""

from bench import compared, table
from measure import measure

SWEEP = """
from registry import Registry, grid

def f(x, cfg, lr):
    return {"fold": x % 10, "acc": x / 7, "metrics": {"fold": x % 10, "val": {"acc": x / 7}}}

configs = [{"depth": 3, "optim": {"lr": step / 10}} for step in range(10)]
Registry("r").map(f, grid(x=range(10**4), cfg=configs, lr=[step / 10 for step in range(10)])).submit().wait()
"""


QUERY = """
import time
from registry import Registry

reg = Registry({path!r}, readonly=True)
reg.reduce("count(*)").to_arrow()  # so that imports are not timed
start = time.perf_counter()
reg.{call}
print(time.perf_counter() - start)
"""


def run(bench):
    def stored(source):
        measure(source, folder := bench.fresh("stored"))
        return str(folder / "r")

    def query(path, call):
        source = QUERY.format(path=path, call=call)
        return lambda: float(measure(source, bench.fresh("query")).printed)

    table("grouping 10^6 jobs", "by a dotted field", "by a plain column", "ratio", "target")
    path = stored(SWEEP)
    for label, dotted, plain in [
        ("by a result's field", '"avg(acc)", by="metrics.fold"', '"avg(acc)", by="fold"'),
        ("by an argument's field", '"avg(acc)", by="cfg.optim.lr"', '"avg(acc)", by="lr"'),
        ("and averaging a field", '"avg(metrics.val.acc)", by="metrics.fold"', '"avg(acc)", by="fold"'),
    ]:
        compared(label, *bench.in_turn(query(path, f"reduce({dotted})"), query(path, f"reduce({plain})")), 2)
