"""Several drivers at once, and drivers that are interrupted or killed."""

import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from faults.calls import noted, square
from faults.kit import assert_squares, driver, held_worker, release, workers_end
from support import counts, run_script, until, write_script

from registry import Registry

TOTAL = str(sum(x * x for x in range(200)))
STUDY = """
    import os, sys
    from faults.calls import hold, square
    from registry import Registry
    from registry_backends.local import Local

    class Slow(Local):
        def start(self, *args, **options):
            if sys.argv[1] == "before":
                hold("started")
            ids = super().start(*args, **options)
            if sys.argv[1] == "after":
                hold("started")
            return ids

    # Logged under its parent's name, so that a process without this script can poll its workers.
    Slow.__module__, Slow.__qualname__ = Local.__module__, Local.__qualname__

    if sys.argv[1] == "together":
        open(f"ready.{os.getpid()}", "w").close()
        hold()
    jobs = Registry("reg").map(square, range(200), const={"held": [] if sys.argv[1] != "held" else [100]})
    jobs.submit(chunks=8, workers=1, backend=Slow() if sys.argv[1] in ("before", "after") else None)
    print(jobs.reduce("sum(result)").item())
"""


@pytest.fixture
def script():
    return write_script(STUDY)


def test_drivers_that_run_one_script_at_once_compute_each_job_once(script):
    with ExitStack() as stack:
        drivers = [stack.enter_context(driver(script, "together")) for _ in range(4)]
        until(lambda: len(list(Path().glob("ready.*"))) == 4)
        release()
        assert [each.communicate() for each in drivers] == [(TOTAL + "\n", "")] * 4
    assert noted() == dict.fromkeys(range(200), 1)


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_driver_killed_in_submit_needs_no_unlocking(script, moment):
    with driver(script, moment) as first:
        until(Path("held").exists)
        with driver(script, "plain") as second:
            reader = Registry("reg", readonly=True)
            for _ in range(5):
                seen = reader.reduce("SELECT count(*) AS n, count(DISTINCT job_id) AS ids FROM results", partial=True)
                assert seen["n"] == seen["ids"]
            first.kill()
            assert second.communicate() == (TOTAL + "\n", "")
    assert noted() == dict.fromkeys(range(200), 1)


def test_workers_outlive_a_killed_driver(script):
    with driver(script, "held"):
        held_worker()
    release()
    workers_end()

    assert counts(Registry("reg").status()) == {"done": 200}


@pytest.fixture
def interruptible():
    """A shell's background job ignores SIGINT, and its children would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_stops_the_waiting_and_not_the_jobs(interruptible):
    script = write_script("""
        from faults.calls import square
        from registry import Registry
        from registry_backends.local import Local

        jobs = Registry("reg").map(square, range(5), const={"held": [3]}).submit(chunks=1)
        poll = Local.poll
        Local.poll = lambda *arguments: print("waiting", flush=True) or poll(*arguments)  # from within the wait
        jobs.wait()
    """)
    with driver(script) as waiting:
        waiting.stdout.readline()
        worker = held_worker()
        waiting.send_signal(signal.SIGINT)
        said = waiting.communicate(timeout=10)[1]
    assert f"The jobs continue; to stop them, call cancel(), or run: batchreg cancel {Path('reg').resolve()}" in said
    assert worker.child.is_running()

    Registry("reg").cancel()


def test_cancel_from_a_new_process_is_one_call_to_the_backend(reg):
    jobs = reg.map(square, range(4), const={"held": range(4)}).submit(chunks=4, workers=2)
    until(lambda: len(noted()) == 2)

    calls = run_script("""
        from registry import Registry
        from registry_backends.local import Local

        cancel = Local.cancel
        Local.cancel = lambda *arguments: (print("cancel"), cancel(*arguments))
        Registry("reg").cancel()
    """)
    assert calls == "cancel"
    workers_end()
    assert counts(jobs.status()) == {"cancelled": 4}


@pytest.mark.parametrize("moment", ["before", "after"])
def test_ctrl_c_in_submit_leaves_no_unrecorded_worker(script, interruptible, moment):
    with driver(script, moment) as submitting:
        until(Path("held").exists)
        submitting.send_signal(signal.SIGINT)
        Path("started").touch()
        assert "KeyboardInterrupt" in submitting.communicate()[1]

    assert not Registry("reg").status().lost
    assert_squares(Registry("reg"), range(200))
    assert noted() == dict.fromkeys(range(200), 1)
