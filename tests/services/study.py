"""A small run whose calls can be counted, and held half way through each chunk."""

import contextlib
import json
import warnings
from collections import Counter

from registry import Registry

from .waiting import until

CHUNK = 20


def _square():
    def square(x):
        import os
        import time

        # Relative paths: the scheduler starts the job elsewhere.
        with open("calls", "a") as calls:
            calls.write(f"{x}\n")
        if x % 20 == 9 and os.path.exists("gate"):
            time.sleep(0.1)  # up to 50 ms of results may stay behind a call that blocks
        if x % 20 == 10 and os.path.exists("gate"):
            with open("waiting", "a") as waiting:
                waiting.write(f"{x}\n")
            while os.path.exists("gate"):
                time.sleep(0.1)
        return x * x

    return square


class Study:
    def __init__(self, folder):
        self.folder, self.reg, self.size = folder, None, 0
        self.configure("local")

    def configure(self, backend, options=(), **settings):
        settings = {"backend": backend, "lost_after": 3, **settings}
        lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
        lines += [f"[backends.{backend}]", *(f"{key} = {json.dumps(value)}" for key, value in dict(options).items())]
        (self.folder / "batchreg.toml").write_text("\n".join(lines))

    def submit(self, chunks, *, held=False, **options):
        if held:
            (self.folder / "gate").touch()
        self.reg, self.size = Registry(self.folder / "runs"), chunks * CHUNK
        self.reg.map(_square(), range(self.size))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(temp|may or may not)")
            return self.reg.submit(chunks=chunks, **{"flush_interval": 0.2, **options})

    def wait_at_gate(self, count):
        """Until this many calls, over all attempts, have come to the gate."""
        until(lambda: len(self._lines("waiting")) >= count, timeout=120)

    def open_gate(self):
        (self.folder / "gate").unlink(missing_ok=True)

    def repeats(self):
        return {int(x) for x, count in Counter(self._lines("calls")).items() if count > 1}

    def is_exact(self):
        status = self.reg.wait(timeout=120, progress=False)
        assert status.done == self.size, str(status)
        totals = self.reg.reduce("count(*) AS n, sum(result) AS total").to_pylist()
        return totals == [{"n": self.size, "total": sum(x * x for x in range(self.size))}]

    def watch_until(self, condition, timeout=90):
        """Wait as a driver does, replacing lost workers, until something is so."""

        def look():
            with contextlib.suppress(TimeoutError):
                self.reg.wait(timeout=1, progress=False)
            return condition()

        return until(look, timeout)

    def close(self):
        self.open_gate()
        if self.reg:
            self.reg.cancel()

    def _lines(self, name):
        return (self.folder / name).read_text().split() if (self.folder / name).exists() else []
