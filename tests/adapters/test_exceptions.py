import json
import subprocess
import threading
import urllib.error
from dataclasses import dataclass


class NoFit(Exception):
    def __init__(self, gene):
        super().__init__(f"no fit for {gene}")
        self.gene = gene


class Keywords(KeyError, OSError):
    __slots__ = ("limit",)

    def __init__(self, *, limit):
        super().__init__("over", limit)
        self.limit = limit


class NoInput(FileNotFoundError):
    def __init__(self, path):
        super().__init__(2, "no input", path)


class BadJson(json.JSONDecodeError):
    def __init__(self):
        super().__init__("bad", "{}", 1)


class Several(ExceptionGroup):
    def __new__(cls, genes):
        return super().__new__(cls, "several", [NoFit(gene) for gene in genes])


@dataclass
class Diverged(Exception):
    step: int


def noted(error):
    error.add_note("in the second pass")
    return error


def holding(part):
    error = NoFit("g1")
    error.part = part
    return error


# How to make each, and the attributes that it must keep.
CASES = [
    (lambda: noted(NoFit("g1")), "args gene __notes__"),
    (lambda: Keywords(limit=None), "args limit"),
    (lambda: NoInput("a.csv"), "args errno filename"),
    (lambda: BadJson(), "args pos doc"),
    (lambda: Several(["g1", "g2"]), "message exceptions"),
    (lambda: ExceptionGroup("some", [holding(threading.Lock())]), "message exceptions"),
    (lambda: Diverged(step=3), "step"),
    (lambda: NameError("no x", name="x"), "name"),
    (lambda: holding(NoFit("inner")), "part"),
    (lambda: holding(threading.Lock()), "args gene"),
    (lambda: json.JSONDecodeError("bad", "x" * 100_000, 5), "pos lineno"),
    (lambda: noted(json.JSONDecodeError("bad", "{}", 1)), "pos __notes__"),
    (lambda: subprocess.CalledProcessError(3, ["fit"], b"x" * 100_000, b"why"), "returncode cmd stderr"),
    (lambda: urllib.error.HTTPError("page", 404, "Not Found", {}, None), "code reason"),
]


def throw(case):
    raise CASES[case][0]()


def facts(error, names):
    return type(error), str(error), [repr(getattr(error, name)) for name in names.split()]


def test_exceptions_keep_their_class_message_and_attributes(reg):
    with reg.executor(1) as pool:
        futures = [pool.submit(throw, case) for case in range(len(CASES))]
        returned = pool.submit(CASES[0][0])
        locked = pool.submit(throw, 9)
    for future, (make, names) in zip(futures, CASES, strict=True):
        assert facts(future.exception(), names) == facts(make(), names)
    assert facts(returned.result(), "args gene") == facts(NoFit("g1"), "args gene")
    assert locked.exception().__notes__ == ["Only the text was kept of what is too large or can't be pickled: part"]


def two_divisions(x):
    return 1 / x + 100 / (x - 1)


def test_a_stored_traceback_marks_the_expression_that_failed(reg):
    jobs = reg.map(two_divisions, [0, 1])
    jobs.submit(chunks=1).wait()
    marked = []
    for text in jobs.reduce("select job_traceback from jobs order by x", partial=True)["job_traceback"]:
        line, marks = text.splitlines()[-3:-1]
        marked.append(line[len(marks) - len(marks.lstrip()) : len(marks)])
    assert marked == ["1 / x", "100 / (x - 1)"]
