"""Running jobs, and seeing how far they are."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from registry.api.scope import Scope
from registry.base.backend import Backend
from registry.base.config import load_config
from registry.base.units import Duration, to_seconds
from registry.dispatch.status import Overview, Status
from registry.dispatch.submitting import Submitted
from registry.dispatch.watch import Observation
from registry.display.progress import job_progress
from registry.store.ids import IdSet
from registry.supervise.pools import request_for

if TYPE_CHECKING:
    from registry.api.jobs import Jobs


class Running(Scope):
    def submit(
        self,
        chunks: int | None = None,
        *,
        chunk_size: int | None = None,
        cost: str | None = None,
        backend: str | Backend | None = None,
        workers: int | None = None,
        resources: Mapping[str, Any] | None = None,
        call_timeout: Duration | None = None,
        retries: int = 0,
        crash_limit: int = 3,
        max_failures: int | None = None,
        run_once: bool = False,
        recycle_calls: int | None = None,
        recycle_memory: str | None = None,
        recycle_slowdown: float | None = None,
        flush_interval: Duration | None = None,
        unattended: bool | None = None,
    ) -> "Jobs":
        """Hand every job that is not done, queued or running to workers, and return without waiting.

        The workers outlive this process. docs/reference.md explains each option.
        """
        self._submit({name: value for name, value in locals().items() if name != "self"})
        return self._as_jobs()

    def _submit(self, options: Mapping[str, Any]) -> Submitted:
        self._store.check_writable("submit")
        config, stages = load_config(), self._stage_names(self._store.log.read())
        request = request_for(self._store, config, options)
        return self._driver.submit(config, self._ids, request, stages, is_own=not self._is_whole)

    def wait(self, timeout: Duration | None = None, *, progress: bool | None = None) -> Status:
        """Wait until no job is queued or running, replacing lost workers. Raises TimeoutError after `timeout`."""
        seconds = None if timeout is None else to_seconds(timeout, "timeout", allow_zero=True)
        return self._status(self._wait(self._ids, seconds, progress))

    def _wait(
        self,
        jobs: IdSet | None,
        timeout: float | None = None,
        progress: bool | None = None,
        stages: Sequence[str] | None = None,
    ) -> Observation:
        return deque(self._follow(jobs, timeout, progress, stages), maxlen=1)[0]

    def _follow(
        self,
        jobs: IdSet | None,
        timeout: float | None = None,
        progress: bool | None = None,
        stages: Sequence[str] | None = None,
    ) -> Iterator[Observation]:
        """Each tick of a wait for these jobs, and for these stages or else its own."""
        names = self._stage_names(self._store.log.read()) if stages is None else stages
        try:
            with job_progress(self._store.files, jobs, progress, stages=names) as show:
                for observation in self._driver.follow(jobs, timeout, names):
                    show(observation)
                    yield observation
        except KeyboardInterrupt:
            from shlex import quote

            how = f"call cancel(), or run: batchreg cancel {quote(self._store.files.url)}"
            print(f"\nStopped waiting. The jobs continue; to stop them, {how}", file=sys.stderr)
            raise
        if not observation.is_over:
            raise TimeoutError(
                f"The jobs were not finished after {timeout:g} s, and continue.\n{self._status(observation)}"
            )

    def status(self) -> Status:
        """Count the jobs in each state. It starts nothing and writes nothing."""
        return self._status(self._driver.look(self._ids))

    def _status(self, observation: Observation) -> Status:
        return Status(self._overview(observation))

    def _overview(self, observation: Observation) -> Overview:
        snapshot, stages = observation.snapshot, self._stage_names(observation.snapshot.state)
        return Overview(self._store.files, snapshot, self._among(snapshot), observation.remarks, stages=stages)

    def cancel(self) -> None:
        """Stop the jobs that are queued or running. Finished results stay. A stage that waits loses its submit."""
        self._cancel()

    def _cancel(self) -> int:
        self._store.check_writable("cancel")
        return self._driver.cancel(self._ids, self._stage_names(self._store.log.read()))
