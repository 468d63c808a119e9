import json
import os
import re
import time
from pathlib import Path

from display.pages import report, rows, section, text
from faults.kit import workers_end
from support import until

from registry import grid

HOSTILE = "</svg></table><script>alert(\"x\")</script><img src=//example.invalid/x onerror='y'>&amp;\x1b"


def fit(n, method, rep):
    time.sleep(0.4 if (n, method, rep) == (10, "ols", 7) else 0.002)
    if method == "lasso" and n == 20:
        raise ArithmeticError(f"no convergence in replicate {rep}")


def test_the_report_tells_how_a_run_went(reg):
    reg.map(fit, grid(n=[10, 20], method=["ols", "lasso", "ridge"], rep=range(16)))
    reg.submit(4, workers=1, recycle_calls=40)
    until(lambda: (status := reg.status()).done + status.failed == 96)
    workers_end()  # a wait gives a worker only a moment for its last heartbeat
    reg.wait()
    body = report(reg)
    assert "80 done16 failed" in text(section(body, "Progress"))
    tips = [title.text for title in section(body, "Workers and chunks").iter("title")]
    assert [tip.partition(",")[0] for tip in tips[1:]] == [f"chunk {n} of fit" for n in range(4)]
    occupancy = section(body, "Occupancy")
    shares = [float(share) for share in re.findall(r"([\d.]+)% [a-z]", text(occupancy.find("p")))]
    assert len(shares) == 4 and 98 <= sum(shares) <= 102
    assert re.search(r"(\d{3} ms|[\d.]+ s) in your function", text(occupancy.find("svg")))
    assert rows(section(body, "Call times"))[1][:2] == ["fit", "96"]
    assert rows(section(body, "Memory and recycles"))[1][2:] == ["2", "finished"]
    # A busy machine can hold up any other call for as long as job 7 sleeps.
    slow = reg.reduce("SELECT job_id::TEXT AS id FROM jobs WHERE job_seconds >= 0.4 ORDER BY job_seconds DESC")["id"]
    slowest = {row[0]: row[-1] for row in rows(section(body, "Slowest jobs"))[1 : 1 + len(slow)]}
    assert list(slowest) == slow and slowest["7"] == "n=10, method='ols', rep=7"
    _, cause = rows(section(body, "Failures by cause"))
    assert cause[:3] == ["16", "fit", "exception"] and "no convergence in replicate 0" in cause[4]
    method, n, rep = map(rows, section(body, "Failures by argument").iter("table"))
    assert [row[:3] for row in method[1:]] == [
        ["lasso", "16 of 32", "50%"],
        *([m, "0 of 32", "0%"] for m in ("ols", "ridge")),
    ]
    assert [row[:2] for row in n] == [["n", "failed"], ["10", "0 of 48"], ["20", "16 of 48"]]
    assert rep[1][:2] == ["0 to 1", "2 of 12"]


def test_the_timeline_shows_splits_and_idle_time(reg):
    def slow(n):
        Path(f"began-{n}").touch()
        while n == 0 and not os.path.exists("began-19"):  # only another worker can get there
            time.sleep(0.02)

    with reg.workers(2):  # warm ones, since any other leaves if its request for work is not answered soon
        reg.map(slow, range(40)).submit(2).wait(60)
    timeline = section(report(reg), "Workers and chunks")
    tips = [title.text.partition(",")[0] for title in timeline.iter("title")]
    assert {"chunk 0 of slow", "chunk 1 of slow", "part of chunk 0 of slow", "split"} <= set(tips)
    assert re.search(rf"{tips.count('split')} splits?, .* Workers had no chunk for .* of their time", text(timeline))


class Trap:
    def __init__(self, n):
        self.n = n

    def __setstate__(self, state):
        Path(f"unpickled-by-{os.getpid()}").touch()


def test_user_text_stays_text_and_nothing_is_loaded_or_unpickled(reg):
    def fail(**arguments):
        raise ValueError(HOSTILE * 500)

    columns = {HOSTILE: [HOSTILE, "b"], "mixed": [1, "a"], "trap": [Trap(1), Trap(2)], "x": [float("nan"), None]}
    reg.map(fail, columns, name=HOSTILE).submit(1).wait()
    body = report(reg)
    assert not {element.tag for element in body.iter()} & {"script", "img", "a", "link", "iframe", "image", "use"}
    assert not {key for element in body.iter() for key in element.attrib} & {"src", "href", "onerror"}
    for title in ("Call times", "Slowest jobs", "Failures by cause", "Failures by argument"):
        assert '<script>alert("x")</script>' in text(section(body, title))
    assert "default-src 'none'" in Path("report.html").read_text()
    assert not os.path.exists(f"unpickled-by-{os.getpid()}")


def test_a_registry_can_be_reported_at_any_stage(reg):
    def gated(n):
        while n and not os.path.exists("go"):
            time.sleep(0.02)

    assert "No job has run yet." in text(report(reg))
    reg.map(gated, range(3))
    assert "3new" in text(report(reg))
    reg.submit(3, workers=1)
    try:
        until(lambda: (status := reg.status()).done and status.running)
        chart = section(report(reg), "Workers and chunks").find("svg")
        assert [box.get("class") for box in chart.iter("rect")] == ["idle", "good", "cool"]
    finally:
        Path("go").touch()
    reg.wait()
    assert "No job is failed or lost." in text(report(reg))


def test_the_page_stays_small_for_thousands_of_workers_over_weeks(reg, monkeypatch):
    def history(day):
        start = time.time() - day * 86400
        beat = {"started": start, "time": start + 500, "ready": start + 9, "busy": 400, "storing": 20, "end": ""}
        beat |= {"host": '"' * 255, "memory": 3 << 30, "recycles": 1}
        attempts = [
            {"chunk": n, "map": 0, "worker": f"0.{n % 1000}.0", "start": start + n / 100, "end": start + n / 100 + 9}
            for n in range(49_000)
        ]
        return {"workers": {f"0.{index}.0": beat for index in range(1000)}, "attempts": attempts}

    reg.map(abs, [1], name=json.dumps('"' * 500)).submit().wait()
    monkeypatch.setattr("registry.report.page.histories", lambda store: [history(day) for day in (21, 14, 7)])
    timeline = text(section(report(reg), "Workers and chunks"))
    assert "147,000 attempts at chunks" in timeline and "80 of the 3,000 workers" in timeline
    assert "Dashes stand for 3 pauses, 21 d in all." in Path("report.html").read_text()
    assert os.path.getsize("report.html") < 1_000_000
