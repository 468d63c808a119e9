"""Calls that wait on a service which keeps the bill, beside a bare asyncio loop and aiometer."""

import sys
from pathlib import Path

from bench import MB, compared, row, table
from measure import measure

sys.path.append(str(Path(__file__).parents[3] / "tests" / "services"))

CALL = """
import asyncio, functools, os, resource, signal, time, aiohttp

@functools.cache
def session():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    return aiohttp.ClientSession(raise_for_status=True, connector=aiohttp.TCPConnector(limit=0))

async def ask(n):
    async with session().get("{url}", params={{"id": n, "seconds": {seconds}}}) as reply:
        return (await reply.json())["id"]
"""
OURS = """
import psutil
from registry import Registry, current_job

async def paid(n):
    answer = await ask(n)
    current_job().spend(dollars=0.05)
    return answer

def kill(indexes):
    for process in psutil.process_iter(["environ"]):
        own = process.info["environ"] or {{}}
        if own.get("BENCHMARK_FOLDER") == os.getcwd() and own.get("BATCHREG_INDEX") in indexes:
            process.kill()

options = dict({options})
jobs = Registry("r").map(paid, range({count})).submit(**options)
{meanwhile}
status = jobs.wait()
assert status.done + status.cancelled == {count}, status
"""
BARE = """
async def main(numbers=iter(range({count}))):
    async def lane():
        return [await ask(n) for n in numbers]
    await asyncio.gather(*(lane() for _ in range({in_flight})))
    await session().close()
asyncio.run(main())
"""
AIOMETER = """
import aiometer, pyrate_limiter as limits

limiter = limits.Limiter(limits.Rate({rate}, limits.Duration.SECOND))

async def limited(n):
    while True:
        await limiter.try_acquire_async("calls")
        try:
            return await ask(n)
        except aiohttp.ClientResponseError:
            await asyncio.sleep(1)

async def main():
    await aiometer.run_on_each(limited, range({count}), max_at_once=200)
    await session().close()
asyncio.run(main())
"""
RATE = 100


def served(bench, program, seconds, *, rate=None, memory=False):
    import resource

    from billing import Service

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    service = Service(rate)
    cost = measure(CALL.format(url=service.url, seconds=seconds) + program, bench.fresh("waiting"), memory=memory)
    service.close()
    return cost, service


def ours(count, options, meanwhile=""):
    return OURS.format(count=count, options=options, meanwhile=meanwhile)


def run(bench):
    table("work (one run each)", "batch-registry", "a bare loop", "ratio", "target")
    for count, seconds, in_flight, target in ((10_000, 0.3, 200, 1.1), (200_000, 1, 5000, 1.15)):
        cost, _ = served(bench, ours(count, f"concurrency={in_flight}"), seconds, memory=True)
        bare, _ = served(bench, BARE.format(count=count, in_flight=in_flight), seconds)
        label = f"{count:,} calls of {seconds} s, {in_flight:,} in flight; {max(cost[2:]) // MB} MB at most"
        compared(label, cost.seconds, bare.seconds, target)

    table(f"2,000 calls to a service that takes {RATE} a second", "of the rate used", "refused", "target")
    stated = f"concurrency=50, limits={{'calls': '{RATE}/s'}}"
    for label, program, target in [
        ("1 worker", ours(2000, stated), "95%; 1%"),
        ("4 workers", ours(2000, f"{stated}, workers=4"), "95%; 1%"),
        ("4, of which 2 are killed", ours(2000, f"{stated}, workers=4", "time.sleep(6); kill(('0', '1'))"), "95%; 1%"),
        ("the rate is not stated", ours(2000, "concurrency=50"), "75%; 10%"),
        ("aiometer with pyrate-limiter, 1 process", AIOMETER.format(count=2000, rate=RATE), ""),
    ]:
        _, service = served(bench, program, 0.1, rate=RATE)
        used = service.paid.total() / (service.times[-1] - service.times[0]) / RATE
        row(label, f"{used:.0%}", f"{service.refused.total() / 2000:.1%}", target)

    table("the bill", "measured", "target")
    _, service = served(bench, ours(2000, "concurrency=50, workers=3, limits={'dollars': 50}"), 0.1)
    row("a total of 50 dollars, with 3 workers", f"{service.paid.total() * 0.05:.2f} spent", "45 to 50")
    for label, meanwhile, target in [
        ("`cancel`, then `submit`", "time.sleep(3); jobs.cancel(); jobs.submit(**options)", "0"),
        ("every process of the worker killed", "time.sleep(3); kill(('0',))", "100 in flight, and 333 of one second"),
    ]:
        _, service = served(bench, ours(2000, "concurrency=100", meanwhile), 0.3)
        row(label, f"{service.paid.total() - 2000} paid twice", target)
