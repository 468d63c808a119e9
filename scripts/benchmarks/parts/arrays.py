"""Calls that take whole arrays, beside Polars, DuckDB and a loop written by hand."""

import chart
from array_programs import BAD_ROWS, INPUT_FILES, OURS, POLARS, TOOLS, program
from bench import compared, row, table
from measure import measure

SEVERAL, TEXT = 10**7, 3 * 10**6


def run(bench):
    def timer(tool, work, rows):
        return bench.timer(program(tool, work, rows), keep=False)

    times = dict(zip(TOOLS, bench.in_turn(*(timer(tool, "roots", 10**8) for tool in TOOLS)), strict=True))
    table("`sqrt(x) * 2` over 10^8 rows", "time")
    for tool, seconds in times.items():
        row(tool, f"{seconds:.2f} s")
    if bench.chart_path:
        chart.add_panel(bench.chart_path, "Seconds for sqrt(x) * 2 over 10^8 rows, in whole arrays", times)

    measure(INPUT_FILES.format(several=SEVERAL, text=TEXT), bench.scratch)
    table("work with `batch=True`", OURS, POLARS, "ratio", "target")
    compared("10^8 rows of `sqrt(x) * 2`", times[OURS], times[POLARS], 0.6)
    for label, work, rows, target in [
        ("3 x 10^6 rows of text, from Parquet", "text", TEXT, None),
        ("10^7 rows of three arguments, from Parquet", "several", SEVERAL, 1.8),
        ("the same, with random floats in no order", "random", SEVERAL, 2.5),
        ("3 x 10^7 rows, a dict of three out", "dicts", 3 * 10**7, None),
    ]:
        compared(label, *bench.in_turn(timer(OURS, work, rows), timer(POLARS, work, rows)), target)

    table("work with `batch=True`", "three bad rows", "none", "ratio", "target")
    sources = (BAD_ROWS.format(checked=(1_234_567, 5_000_001, 9_876_543), bad=bad) for bad in (True, False))
    compared("10^7 rows", *bench.in_turn(*map(bench.timer, sources)), 1.5)
