"""A run on the Slurm that `sbatch` reaches, such as one from tests/services/slurm.sh."""

from measure import measure

ON_REQUEST = True

SLURM = """
import time, warnings
from registry import Registry
warnings.simplefilter("ignore")
def f(x):
    return 2 * x
reg = Registry("store")
reg.map(f, range(1_457_500))
start = time.perf_counter()
reg.submit(chunks=292, backend="slurm")
print(time.perf_counter() - start)
assert reg.reduce("sum(result)").item() == 1_457_500 * 1_457_499
"""


def run(bench):
    cost = measure(SLURM, bench.fresh("slurm"))
    print(
        f"\nOn Slurm, 1,457,500 calls in 292 chunks took {cost.seconds:.0f} s, "
        f"and `submit` returned in {float(cost.printed):.2f} s (target 5)."
    )
