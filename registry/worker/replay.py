"""One job, called again in the user's own process."""

import atexit
import os
import shutil
import tempfile
from contextlib import ExitStack
from typing import Any

from registry.freezing.thaw import check_python, thaw_here
from registry.store.arguments import ArgumentReader
from registry.store.format.ids import IdSet
from registry.store.store import Store
from registry.worker.child.calls.caller import Function
from registry.worker.child.calls.callers import caller_class
from registry.worker.child.calls.seeding import job_seeds, seeded
from registry.worker.const_tables import load_tables, with_tables
from registry.worker.job import Job, job_folder, runnable, set_job_finder


def replay(store: Store, job_id: int, *, in_new_folder: bool = False) -> Any:
    """With the code that the map has now."""
    state = store.log.read()
    map_ = state.map_of(job_id)
    version = with_tables(runnable(store.files, map_), state.stages.get(map_.name))
    check_python(version.code)
    ((_, table),) = ArgumentReader(store.files).windows(map_, IdSet.of([job_id]))
    seed = None if version.seed is None else job_seeds(version, table)[0]

    def folder() -> str:
        """A copy of the job's own, so that the replay sees its checkpoints and changes none."""
        copy = tempfile.mkdtemp(prefix=f"batchreg-job-{job_id}-")
        own = job_folder(store.files, store.id, version.code["folder"], job_id, state.epoch(job_id))
        if os.path.isdir(own) and not in_new_folder:
            shutil.copytree(own, copy, dirs_exist_ok=True)
        atexit.register(shutil.rmtree, copy, ignore_errors=True)
        return copy

    job = Job(job_id, 1, seed, folder)
    with ExitStack() as stack:
        fn, const = stack.enter_context(thaw_here(version.code, store.objects))
        const = {**const, **load_tables(version.code, store.objects)}
        call = caller_class(version).prepare_one(Function(fn, const, version), store.files, table)
        stack.callback(set_job_finder, set_job_finder(lambda: job))
        if seed is not None:
            stack.enter_context(seeded(seed))
        return _finished(call()) if version.is_async else call()


def _finished(coroutine: Any) -> Any:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(coroutine)
    with ThreadPoolExecutor(1) as thread:  # a notebook has a loop running in this one
        return thread.submit(asyncio.run, coroutine).result()
