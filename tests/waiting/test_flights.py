"""Calls that wait, against a service that keeps the bill."""

import asyncio
import functools
import os
import signal
import time
import urllib.request
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from faults.kit import kill
from services.billing import Service
from support import counts, run_python, until, worker_processes, write_script

from registry import current_job
from registry.dispatch import closing
from registry.store.format.commits import CancelCommit
from registry.store.format.submissions import read_beat


class HoldingService(Service):
    """While it `holds`, paid calls stay in flight."""

    holds = False

    async def _answer(self, *request):
        status, answer = await super()._answer(*request)
        while self.holds and status == 200:
            self.in_flight += 1
            await asyncio.sleep(0.01)
            self.in_flight -= 1
        return status, answer


@pytest.fixture
def service():
    service = HoldingService(retry_after=0.2)
    yield service
    service.holds = False
    service.close()


@functools.cache
def session():
    import aiohttp

    return aiohttp.ClientSession(raise_for_status=True, connector=aiohttp.TCPConnector(limit=0))


async def ask(n, url, seconds=0.0):
    print("asking", n)
    async with session().get(url, params={"id": n, "seconds": seconds}) as reply:
        current_job().spend(tokens=(await reply.json())["usage"]["total_tokens"], dollars=0.5)
    if n == 7:
        warnings.warn("seven", stacklevel=1)
    if n == 9:
        raise ValueError("nine")
    return current_job().id


def fetch(n, url, seconds=0.0, refuse=0):
    urllib.request.urlopen(f"{url}?id={n}&seconds={seconds}&refuse={refuse}").close()
    current_job().spend(dollars=0.5)
    return n


def six_in_flight(reg, service):
    service.holds = True
    jobs = reg.map(fetch, range(12), const={"url": service.url, "seconds": 0.2}).submit(concurrency=6)
    until(lambda: service.in_flight == 6)
    return jobs


def has_heard_of_the_cancel(reg):
    (key,) = reg._store.log.read().submissions
    return read_beat(reg._store.files, key, "0.0.0").finishing


def test_each_call_in_flight_is_a_job_of_its_own(reg, service):
    service.holds = True
    jobs = reg.map(ask, range(100), const={"url": service.url, "seconds": 0.4}).submit(concurrency=50, retries=1)
    until(lambda: service.most_in_flight >= 50)
    service.holds = False
    assert (counts(jobs.wait()), service.most_in_flight) == ({"done": 99, "failed": 1}, 50)
    assert list(jobs.results(default=9)) == list(range(100))
    assert (reg.log(3), reg.log(9), jobs.errors()["job_error"]) == (
        "asking 3\n",
        "asking 9\n" * 2,
        ["ValueError: nine"],
    )
    facts = "SELECT n, job_attempts, job_spent.tokens, job_warnings FROM jobs WHERE n IN (7, 9) ORDER BY n"
    assert [list(row.values()) for row in jobs.reduce(facts).to_pylist()] == [
        [7, 1, 3, ["UserWarning: seven"]],
        [9, 2, 6, []],
    ]
    assert "job_spent" not in jobs.reduce(partial=True).columns and "50.5 dollars" in str(jobs.status())
    reg.sync()
    assert jobs.reduce("sum(job_spent.dollars)", partial=True).item() == 49.5


def test_a_throttled_call_is_made_again_whichever_client_raised(reg, service, monkeypatch):
    def with_client(client, url):
        target = f"{url}?id={client}&refuse=1"
        if client == "aiohttp":
            return asyncio.run(with_aiohttp(target))
        if client == "openai":
            import openai

            return openai.OpenAI(base_url=url, max_retries=0).chat.completions.create(model="busy", messages=[]).id
        if client == "urllib":
            return urllib.request.urlopen(target).status
        return __import__(client).get(target).raise_for_status() and 200

    async def with_aiohttp(target):
        import aiohttp

        async with aiohttp.request("GET", target, raise_for_status=True) as reply:
            return reply.status

    monkeypatch.setenv("OPENAI_API_KEY", "made-up-0123456789")
    jobs = reg.map(with_client, ["aiohttp", "httpx", "openai", "requests", "urllib"], const={"url": service.url})
    assert counts(jobs.submit(concurrency=5).wait()) == {"done": 5}
    assert list(service.refused.values()) == list(service.paid.values()) == [1] * 5


def test_a_call_that_is_always_throttled_fails_alone(reg, service):
    jobs = reg.map(fetch, {"n": range(60), "refuse": [99] + [0] * 59}, const={"url": service.url, "seconds": 0.05})
    assert counts(jobs.submit(concurrency=4).wait()) == {"done": 59, "failed": 1}
    assert service.refused["0"] == 10


SKIPPING_CLOCK = """
    import os, time
    time.monotonic = lambda real=time.monotonic: real() + os.path.getsize({path!r})
"""


def test_jobs_fail_with_the_services_error_once_nothing_has_got_through_for_ten_minutes(reg, service, monkeypatch):
    def is_refused_twice_more():
        """The second try shows that the worker has judged the first."""
        before = service.refused.total()
        until(lambda: service.refused.total() >= before + 2)

    skipped = write_script("", "clock/skipped")  # the worker's clock is ahead by a second for each byte
    write_script(SKIPPING_CLOCK.format(path=str(skipped)), "clock/sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(skipped.parent), prepend=os.pathsep)
    jobs = reg.map(fetch, range(5), const={"url": service.url, "refuse": 10**6})
    jobs.submit(workers=1, chunks=1, limits={"calls": "100/s"})
    try:
        is_refused_twice_more()
        os.truncate(skipped, 540)
        is_refused_twice_more()
        assert jobs.status().failed == 0
        os.truncate(skipped, 600)
        assert counts(jobs.wait(60)) == {"failed": 5}
    finally:
        jobs.cancel()
    errors = jobs.reduce("SELECT DISTINCT job_error FROM jobs")["job_error"]
    assert len(errors) == 1 and "HTTP Error 429" in errors[0]
    assert not service.paid


def test_a_total_holds_for_all_workers_and_stages_and_the_next_submit_takes_the_rest(reg, service):
    first = reg.map(fetch, range(30), const={"url": service.url})
    second = reg.map(fetch, first.select("n + 100 AS n"), const={"url": service.url}, name="second")
    status = second.submit(workers=2, concurrency=4, limits={"dollars": 20}, unattended=False).wait()
    assert (service.paid.total(), counts(status)) == (40, {"done": 10, "cancelled": 20})
    assert "limit of 20 dollars" in str(status)
    run_python("-m", "registry", "submit", "reg", "--limit", "calls=5", "--concurrency", "2")
    assert (reg.wait().done, set(service.paid.values())) == (45, {1})


def test_a_rate_holds_for_all_workers(reg, service):
    # After a stall, all the calls in flight reach the service at once, so there are few.
    jobs = reg.map(fetch, range(80), const={"url": service.url}).submit(
        workers=2, concurrency=2, limits={"calls": "40/s"}
    )
    assert counts(jobs.wait()) == {"done": 80}
    assert max(sum(0 <= each - start < 1 for each in service.times) for start in service.times) <= 52


@pytest.mark.parametrize("how", ["cancel", "signal"])
def test_calls_in_flight_finish_and_count_when_the_run_is_stopped(reg, service, how):
    jobs = six_in_flight(reg, service)
    if how == "cancel":
        with ThreadPoolExecutor(1) as thread:
            cancelling = thread.submit(jobs.cancel)
            until(lambda: has_heard_of_the_cancel(reg))
            service.holds = False
            cancelling.result()
        assert counts(jobs.status()) == {"done": 6, "cancelled": 6}
        jobs.submit(concurrency=6)
    else:
        kill(worker_processes(), signal.SIGTERM)
        service.holds = False
    assert (list(jobs.results()), set(service.paid.values())) == (list(range(12)), {1})


def test_a_wait_counts_the_results_that_land_while_it_closes_a_cancelled_run(reg, service, monkeypatch):
    def release_and_await(*arguments):
        service.holds = False
        await_last_flushes(*arguments)

    jobs, await_last_flushes = six_in_flight(reg, service), closing._await_last_flushes
    reg._store.log.commit(lambda state: CancelCommit(state.jobs))  # as a worker does at a limit: it closes nothing
    until(lambda: has_heard_of_the_cancel(reg))
    monkeypatch.setattr(closing, "_await_last_flushes", release_and_await)
    assert counts(jobs.wait()) == {"done": 6, "cancelled": 6}


@pytest.mark.parametrize("is_async", [False, True])
def test_a_crash_and_a_timeout_cost_only_their_own_jobs(reg, is_async):
    def blocking(n):
        time.sleep({2: 60, 4: 0.05}.get(n, 0.1))
        return os._exit(3) if n == 4 else n

    async def awaiting(n):
        await asyncio.sleep({2: 60, 4: 0.05}.get(n, 0.1))
        return os._exit(3) if n == 4 else n

    jobs = reg.map(awaiting if is_async else blocking, range(8)).submit(concurrency=4, call_timeout=4, crash_limit=1)
    assert list(jobs.results(default=None)) == [0, 1, None, 3, None, 5, 6, 7]
    assert jobs.reduce("SELECT job_error_kind AS k FROM jobs WHERE k IS NOT NULL ORDER BY n")["k"] == [
        "timeout",
        "crash",
    ]


def test_an_executor_and_debug_take_an_async_function(reg):
    async def double(n):
        await asyncio.sleep(0.01)
        return 2 * n

    with reg.executor(concurrency=20, limits={"calls": "1000/s"}) as pool:
        assert list(pool.map(double, range(50))) == list(range(0, 100, 2))
    assert reg.debug(3) == 6


def test_a_seeded_async_call_draws_what_a_plain_one_does_and_sees_its_own_file(reg):
    import random

    def plain(n):
        return random.random(), Path(f"{n}.txt").read_text()

    async def waiting(n):
        return plain(n)

    for n in range(3):
        Path(f"{n}.txt").write_text("")
    both = [reg.map(fn, range(3), seed=1) for fn in (plain, waiting)]
    reg.submit(workers=1)
    assert list(both[0].results()) == list(both[1].results())
    Path("1.txt").write_text("edited")
    assert reg.map(waiting, range(3), seed=1, on_change="rerun").status().new == 1


def test_what_makes_no_sense_is_refused_with_its_cause(reg):
    jobs = reg.map(abs, range(30))
    for limit in ("fast", "0/s", "5/fortnight", -1, float("nan"), True, "50"):
        with pytest.raises(ValueError, match="limit on calls must be a rate"):
            jobs.submit(limits={"calls": limit})
    for name, options in (("seed", {"seed": 1}), ("batch", {"batch": True})):
        with pytest.raises(ValueError, match=f"{name}= can't go with"):
            reg.map(abs, [1], name=name, **options).submit(concurrency=2)
    assert "limits names 'token'" in str(jobs.submit(workers=1, limits={"token": "9/s"}).wait())
    bad = reg.map(lambda amount: current_job().spend(tokens=amount), [-1, "3", 2]).submit(workers=1)
    bad.wait()
    assert sorted(error.partition(":")[0] for error in bad.errors()["job_error"]) == ["TypeError", "ValueError"]
    assert bad.reduce("sum(job_spent.tokens)", partial=True).item() == 2
