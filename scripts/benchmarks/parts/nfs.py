"""The calls that a real NFS server gets. It needs root on Debian, and boots a small guest."""

import subprocess
import sys
import tempfile
from pathlib import Path

from bench import row, table

ON_REQUEST = True
SERVICES = Path(__file__).parents[3] / "tests" / "services"
ON_THE_SERVER = f"""
import sys
sys.path.insert(0, {str(SERVICES)!r})
from hosts import Project, nfs_calls
a = Project("def double(x):\\n    return 2 * x").notebook("a")
def cost(code):
    before = nfs_calls("a")
    a(code)
    return nfs_calls("a") - before
a("reg = Registry('r'); import duckdb, pyarrow.parquet")
print(cost("reg.map(double, range(30_000)).submit(chunks=300, workers=2).reduce('sum(result)')"))
a("idle = reg.map(double, [0], name='idle').submit(workers=0)")
print(cost("try: idle.wait(60)\\nexcept TimeoutError: pass"))
"""


def run(bench):
    with tempfile.TemporaryDirectory(prefix="tb-nfs-", dir="/tmp") as folder:

        def testbed(verb, *arguments):
            return subprocess.check_output(["bash", SERVICES / "nfs.sh", verb, folder, *arguments], text=True)

        testbed("start")
        try:
            whole, idle = map(int, testbed("run", "server", sys.executable, "-B", "-c", ON_THE_SERVER).split())
        finally:
            testbed("stop")
    table("work, on NFS 4.2", "calls to the server", "target")
    row("`map`, a run of 300 chunks, and `reduce`", f"{whole:,}", "1,000" + ("" if whole <= 1000 else ", **missed**"))
    row("the first minute of an idle `wait`", f"{idle:,}", "")
