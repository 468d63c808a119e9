"""An executor's workers are kept through refusals, errors and the end of the script."""

import os

import pytest
from support import run_script, until

from registry import RegistryError
from registry.base.backend import backend_named
from registry.supervise.driver import Driver


def worker():
    return os.getppid()


def test_workers_stay_warm_after_a_refused_start(reg, monkeypatch):
    def refuse(*_, **__):
        raise RegistryError("the queue is full")

    with reg.executor(1) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(type(backend_named("local", {})), "start", refuse)
            assert "the queue is full" in str(pool.submit(worker).exception())
        assert len({pool.submit(worker).result() for _ in range(3)}) == 1


def test_an_error_in_looking_after_workers_is_told_once_and_does_not_end_it(reg, monkeypatch):
    tries = []

    def fail(*_):
        tries.append(1)
        raise KeyError("odd")

    monkeypatch.setattr(Driver, "keep_warm", fail)
    with pytest.warns(UserWarning, match="warm workers.*odd") as caught, reg.workers(1):
        until(lambda: len(tries) >= 2)
    # The garbage of earlier tests may add a ResourceWarning.
    assert len([each for each in caught if each.category is not ResourceWarning]) == 1


@pytest.mark.filterwarnings("ignore:.*temporary folder")
@pytest.mark.parametrize("site", ["lsf"], indirect=True)
def test_futures_end_after_the_script_where_no_thread_can_then_be_started(site):
    printed = run_script("""
        import threading
        from registry import Registry

        def refuse(_):  # as Python 3.12.0 to 3.12.2 do
            raise RuntimeError("can't create new thread at interpreter shutdown")

        pool = Registry("reg").executor(1, backend="lsf")
        threading.Thread.start = refuse
        for x in range(3):
            pool.submit(pow, x, 2).add_done_callback(lambda future: print(future.exception() or future.result()))
    """)
    assert sorted(printed.splitlines()) == ["0", "1", "4"]
