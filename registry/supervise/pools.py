"""Warm workers, from the driver's side: starting a pool, keeping it, and letting it go."""

import os
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from registry.base import process
from registry.base.config import Config, load_config
from registry.base.errors import RegistryError, warn
from registry.base.threads import start_thread
from registry.base.units import to_count
from registry.dispatch import launching
from registry.dispatch.closing import close
from registry.dispatch.submit import opening
from registry.dispatch.submit.request import Request, make_request
from registry.dispatch.watch.watching import await_exits
from registry.sources import variables
from registry.store.format import layout
from registry.store.format.commits import SubmitCommit
from registry.store.format.ids import IdSet
from registry.store.format.submissions import Launch, Submission, read_beat, write_lease
from registry.store.storage.files import random_name
from registry.store.store import Store
from registry.supervise.driver import Driver
from registry.supervise.stewards import ensure_stewards

_entered: list["WarmWorkers"] = []  # innermost last. Threads share them, since work is often submitted from a thread
os.register_at_fork(after_in_child=_entered.clear)


class WarmWorkers:
    """Workers that stay from `start` to `release`. Within a `with`, they also take the submits that name no others."""

    def __init__(self, driver: Driver, count: int | None, backend: Any = None, resources: Any = None) -> None:
        store = driver.store
        store.check_writable("start workers")
        count = None if count is None else to_count(count, "count")
        request = make_request(load_config(), {"workers": count, "backend": backend, "resources": resources})
        if request.workers is None:
            raise ValueError(f"Say how many workers to keep on {type(request.backend).__name__}, as in workers(8).")
        self.store, self._driver, self._request, self._count = store, driver, request, request.workers
        self._pool: Submission | None = None
        self._environment: dict[str, str] = {}  # that its workers were started with
        self._keeping: threading.Thread | None = None
        self._is_started = False
        self._leased = 0.0
        self._released = threading.Event()
        self._lock = threading.Lock()

    @property
    def slots(self) -> int:
        """How many calls they make at once."""
        return self._count * self._request.options.processes

    def start(self) -> None:
        if self._is_started:
            raise RuntimeError("These workers have been started before. Call workers() again for new ones.")
        try:
            self._open_pool()
        except BaseException:
            self.release()
            raise
        self._is_started, self._leased = True, time.monotonic()
        self._released.clear()  # an earlier start may have been refused
        # Without this thread, each round renews the lease, and whoever waits for it replaces the workers.
        self._keeping = start_thread(self._keep, "batchreg-workers")
        # The first `map` would import it anyway, but after freezing. NumPy's warning filters would then be new in the
        # second round, and for changed settings each worker starts a new calling process.
        import pyarrow  # noqa: F401

    def _open_pool(self) -> str:
        """A driver that was silent for long may find that its pool was closed. Then it gets another."""
        store, request = self.store, self._request

        def commit(planned: Submission) -> Submission:
            store.log.commit(lambda _: SubmitCommit(planned))
            self._pool = planned
            return planned

        with self._lock:
            is_stale = any(os.environ.get(name) != self._environment.get(name) for name in list(variables.mentioned))
            if self._pool and is_stale:
                self._let_go(self._pool)
            if is_stale or not (self._pool and self._pool.id in store.log.read().submissions):
                self._environment = dict(os.environ)
                key, backend = random_name(), launching.describe(request.backend)
                launch = Launch(self._count, time.time(), process.identify(), 0)
                pool = Submission(key, store.files.url, backend, request.options, (), (launch,), IdSet(), key)
                opening.open_submission(store, pool, request.backend, commit, erases_nothing=True)
            assert self._pool
            return self._pool.id

    def request(self, config: Config, options: Mapping[str, Any]) -> Request:
        """For a submit that is to run on these workers."""
        own = self._request
        if config.unattended:  # this process looks after the rounds, until `release` leaves stewards for the last ones
            config = replace(config, unattended=None)
        request = make_request(config, {**options, "backend": own.backend, "workers": self._count})
        if not self._keeping and not self._released.is_set():
            self._renew_lease()
        return replace(
            request,
            options=replace(request.options, resources=own.options.resources, lost_after=own.options.lost_after),
            pool="" if self._released.is_set() else self._open_pool(),
            named=tuple(name for name in request.named if name not in ("backend", "workers")),
        )

    def _keep(self) -> None:
        """Renew the lease, and replace the workers that end, also between rounds."""
        has_warned = False
        while not self._released.wait(min(1, self._request.options.lost_after / 6)):
            assert self._pool
            try:
                self._renew_lease()
                self._driver.keep_warm(self._pool.id)
            except (RegistryError, OSError):
                pass  # whoever waits meets the same trouble, and reports it
            except Exception as error:
                if not has_warned:
                    warn(f"Looking after the warm workers failed, and will be tried again: {error!r}")
                has_warned = True

    def _renew_lease(self) -> None:
        if self._pool and time.monotonic() - self._leased > self._request.options.lost_after / 3:
            write_lease(self.store.files, self._pool.id)
            self._leased = time.monotonic()

    def release(self) -> None:
        """The workers finish what was submitted, and end. It does not wait for that."""
        self._released.set()
        if self._keeping and self._keeping is not threading.current_thread():
            self._keeping.join()
        if self._pool:
            self._let_go(self._pool)

    def _let_go(self, pool: Submission) -> None:
        store = self.store
        if pool.id not in store.log.read().submissions:
            return
        write_lease(store.files, pool.id, is_ended=True)
        snapshot = store.snapshot()
        rounds = snapshot.rounds_of(pool.id)
        unfinished = IdSet.union(run.left(snapshot.state) for run in rounds)
        if unfinished:
            if self._request.unattended:
                ensure_stewards(store, unfinished)
            return
        for run in rounds:
            close(store, run.submission.id)
        if self._request.backend._is_local:
            beats = (read_beat(store.files, pool.id, name) for name in store.files.list(layout.beats(pool.id)))
            await_exits(beat.process for beat in beats if beat)
        close(store, pool.id)

    def __enter__(self) -> Self:
        self.start()
        _entered.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self in _entered:  # and so this is no forked copy of the driver
            _entered.remove(self)
            self.release()


def request_for(store: Store, config: Config, options: Mapping[str, Any]) -> Request:
    """A submit's request: for the warm workers that it is inside, unless it names a backend or resources."""
    if options.get("backend") is None and options.get("resources") in (None, {}):
        for workers in reversed(list(_entered)):
            if workers.store.files.url == store.files.url:
                return workers.request(config, options)
    return make_request(config, options)
