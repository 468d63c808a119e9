import shlex
import subprocess
import sys
from pathlib import Path

from registry import Registry


def test_query_prints_an_aligned_table(batchreg, study):
    assert batchreg("query", "study", "avg(result) AS mean, count(*) AS k", "--by", "method", "--partial").stdout == (
        "method  mean  k\n──────  ────  ─\nlasso    2.5  4\nols      3.5  6\n"
    )


def test_query_prints_every_row_and_whole_values(batchreg, study):
    sql = "SELECT range AS i, repeat('x', 100) || chr(27) || '[2J' || chr(10) AS text, 1 / 3 AS third FROM range(5000)"
    rows = [line.split() for line in batchreg("query", "study", sql).stdout.splitlines()[2:]]
    assert rows == [[str(i), "x" * 100 + r"\x1b[2J\n", repr(1 / 3)] for i in range(5000)]
    assert batchreg.json("query", "study", "FROM range(5000)") == [{"range": i} for i in range(5000)]


def test_json_is_valid_for_odd_values_and_for_no_rows(batchreg, study):
    sql = "SELECT 'nan'::DOUBLE AS a, 2::HUGEINT * 9223372036854775807 AS a, DATE '2024-02-29' AS d, [NULL, 1] AS l"
    assert batchreg.json("query", "study", sql) == [{"a": "NaN", "a_1": 2**64 - 2, "d": "2024-02-29", "l": [None, 1]}]
    assert batchreg.json("query", "study", "FROM jobs WHERE n > 99") == []


def test_query_refuses_an_answer_that_would_drop_failures(batchreg, study):
    done = batchreg("query", "study", "avg(result)", code=1)
    assert done.stdout == ""
    assert "2 of 12 jobs are not done" in done.stderr
    assert "--partial reads only the jobs that are done" in done.stderr


def test_export_takes_what_query_takes(batchreg, study):
    arguments = ["export", "study", "out.csv", "'=' || max(result) AS top", "--by", "method", "--partial"]
    warning, wrote = batchreg(*arguments).stderr.splitlines()
    assert warning.startswith("Warning: ") and warning.endswith("pass --verbatim.")
    assert wrote == "Wrote 2 rows to out.csv."
    batchreg(*arguments, "--verbatim")
    assert Path("out.csv").read_text() == '"method","top"\n"lasso","=4"\n"ols","=6"\n'


def test_errors_leads_from_the_cause_to_the_debugger(batchreg, study):
    done = batchreg("errors", "study")
    assert done.stdout.startswith("2 jobs of fit: exception at ")
    assert "For example job 10 (n=5, method='lasso'):" in done.stdout
    assert 'raise ArithmeticError(f"no convergence for {n}")' in done.stdout
    replay = [sys.executable, *shlex.split(done.stderr.splitlines()[-1])[1:]]
    typed = "import pdb; pdb.pm()\np (method, n * 111)\n"
    assert "('lasso', 555)" in subprocess.run(replay, input=typed, capture_output=True, text=True, check=False).stdout
    assert batchreg.json("errors", "study") == Registry("study").errors().to_pylist()
    assert batchreg.json("errors", "study", "--where", "n < 5") == []


def test_log_shows_one_call_or_searches_many(batchreg, study):
    assert batchreg("log", "study", 10).stdout == "fitting 5 by lasso\n"
    silent = batchreg("log", "study", 1)
    assert (silent.stdout, silent.stderr[:19]) == ("", "Nothing was printed")
    assert batchreg("log", "study", "--search", "[13] by l").stdout == "6: fitting 1 by lasso\n8: fitting 3 by lasso\n"
    failed = batchreg.json("log", "study", "--where", "job_state = 'failed'")
    assert failed == [{"job_id": 10, "log": "fitting 5 by lasso\n"}]


def test_log_shows_a_workers_own(batchreg, study):
    assert batchreg("log", "study", "--worker", "all").stdout.endswith("/0.0: ready\n")
    assert [(row["worker"], row["log"]) for row in batchreg.json("log", "study", "--worker", "0.0")] == [
        ("0.0", "ready\n")
    ]


def test_log_gives_a_pipe_the_very_bytes(batchreg, reg):
    reg.map(lambda n: sys.stdout.buffer.write(b"\xff\x00\r\x1b[1m"), [1]).submit().wait()
    assert batchreg("log", "reg", 0, text=False, input=b"").stdout == b"\xff\x00\r\x1b[1m"


def test_report_covers_the_selection(batchreg, study):
    batchreg("report", "study", "out.html", "--where", "n = 6")
    page = Path("out.html").read_text()
    assert "no convergence for 6" in page
    assert "no convergence for 5" not in page
