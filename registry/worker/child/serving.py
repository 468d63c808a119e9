"""The child's life: it loads the code, then works through the tasks that the supervisor sends.

Calls are made in bursts. The clock, the output and the memory are looked at between bursts, and outcomes are
handed to the supervisor every few bursts.
"""

import faulthandler
import math
import os
import signal
import time
import traceback
from bisect import bisect_left
from typing import TYPE_CHECKING, NoReturn

from registry.base import secrets
from registry.base.environment import storage_options
from registry.base.errors import RegistryError, StorageError
from registry.base.internals import run_exit_functions
from registry.base.process import host
from registry.freezing.thaw import apply_script_settings, check_python, thaw
from registry.sources import libraries, variables
from registry.sources.places import Ignored
from registry.store.storage.locations import open_files
from registry.store.storage.objects import Objects
from registry.values import arrays
from registry.worker.child.bursts import Bursts
from registry.worker.child.calls import seeding
from registry.worker.child.calls.caller import Function, Surroundings
from registry.worker.child.calls.callers import caller_class
from registry.worker.child.capture import CallWarnings, CapturedOutput
from registry.worker.child.changes import Changes
from registry.worker.child.leftovers import Leftovers
from registry.worker.child.outcomes import PromptOutcomes, UnsentOutcomes
from registry.worker.child.stop_signals import StopSignals
from registry.worker.child.watching.watcher import Watcher
from registry.worker.const_tables import load_tables
from registry.worker.messages import MOST_SINGLY, Channel, GaveUp, MayICall, Pause, Setup, Task
from registry.worker.shared_memory import HALT, SharedMemory

if TYPE_CHECKING:
    from registry.worker.child.flights import Flights

STACK_SIGNAL = signal.SIGVTALRM  # asks for the stack of a hung call; no program has another use for it

_HAND_OVER_SECONDS = 0.03
_ENCODE_AT = 3000  # values


def serve(channel: Channel, shared: SharedMemory, setup: Setup) -> NoReturn:
    try:
        child = _Child(channel, shared, setup)
        channel.send(Pause.READY)
        while (task := channel.receive()) is not None:
            if isinstance(task, Task):  # anything else was sent for a task that it has declined
                channel.clear_tray()
                channel.send(child.run(task))
    except ConnectionError:
        pass
    except BaseException as error:
        text = str(error) if isinstance(error, RegistryError) else secrets.hide(traceback.format_exc())
        channel.send(GaveUp(text, error.errno if isinstance(error, StorageError) else None))
    run_exit_functions()
    os._exit(0)


class _Child:
    def __init__(self, channel: Channel, shared: SharedMemory, setup: Setup) -> None:
        self._channel, self._shared = channel, shared
        faulthandler.enable(shared.stack)
        # The signal then ends the process: a native call that it cut short must not return as if it had finished.
        faulthandler.register(STACK_SIGNAL, shared.stack, chain=True)
        output, leftovers = CapturedOutput(shared, enabled=setup.options.logs), Leftovers(shared)
        signals = StopSignals(shared, leftovers)
        files = open_files(setup.root, storage_options())
        objects, code = Objects(files), setup.version.code
        check_python(code)
        self._watcher = watcher = Watcher(setup.version, files.folder)
        fn, const = thaw(code, objects)
        sources, ignored, who = setup.version.sources, setup.version.ignored, f"the worker on {host()}"
        variables.check_values(sources, ignored, who)
        libraries.check_versions(sources, Ignored(ignored).has_label, who)
        const = {**const, **load_tables(code, objects)}
        output.capture()
        apply_script_settings(code, objects)
        seeding.Streams().seed(os.urandom(16))  # a module that seeds on import would give all workers one stream
        self._unsent = UnsentOutcomes(objects.put, keeps_scalars=setup.version.for_executor)
        function = Function(fn, const, setup.version)
        surroundings = Surroundings(setup, files, shared, self._unsent, leftovers, watcher)
        self._flights: Flights | None = None
        if setup.options.has_flights(setup.version):
            from registry.worker.child import flights

            signals.are_put_off = True
            self._flights = flights.Flights(function, surroundings, channel, output)
        else:
            self._prompt = PromptOutcomes(channel, objects.put) if setup.version.for_executor else None
            self._caller = caller_class(setup.version)(function, surroundings)
            self._bursts = Bursts(self._caller, surroundings, output, CallWarnings(shared, output), signals)
            # An executor's calls keep state between them, as those of a process pool do.
            self._changes = None if setup.version.for_executor else Changes(fn, const)
        watcher.loaded(fn, const)
        self._get, self._submission = objects.get, ""
        leftovers.remember(code["folder"])
        os.register_at_fork(after_in_child=channel.socket.close)

    def run(self, task: Task) -> Pause:
        if self._submission not in ("", task.submission) and self._watcher.is_stale():
            return Pause.WORN
        self._submission = task.submission
        table, ids, unsent = arrays.from_ipc(task.arguments), task.jobs.to_sequence(), self._unsent
        self._watcher.load(table, self._get)
        unsent.writer.note_keys(task.keys)
        if self._flights:
            return self._flights.run(task, table)
        self._caller.load(task, table)
        self._bursts.load(task)
        alone = sorted(bisect_left(ids, job_id) for job_id in {*task.alone, *task.crashes, *task.forced_failures})
        position, failed, pause = 0, 0, Pause.READY
        held_since = time.perf_counter()
        singly = len(ids) if self._prompt and len(ids) <= MOST_SINGLY else task.singly
        while position < len(ids) and pause is Pause.READY and not self._shared.slots[HALT]:
            is_alone = bool(alone) and alone[0] == position
            if is_alone or task.announce or unsent.is_full or time.perf_counter() - held_since >= _HAND_OVER_SECONDS:
                self._hand_over()
                held_since = time.perf_counter()
            elif len(unsent.values) >= _ENCODE_AT:
                unsent.encode()
            room = (alone[0] if alone else len(ids)) - position
            size = self._bursts.begin(position, 1 if is_alone or position < singly else room)
            if not size:
                break
            before, failed_before = unsent.count, len(unsent.failed)
            if is_alone and ids[position] in task.forced_failures:
                self._bursts.fail_without_calling(ids[position])
            elif task.announce and not self._may_call(ids[position] if size == 1 else None):
                break
            else:
                pause = self._bursts.run(position, size)
            position += unsent.count - before
            if is_alone and unsent.count > before:
                del alone[0]
                held_since = -math.inf
            failed += len(unsent.failed) - failed_before
            if self._prompt:
                self._prompt.take(unsent)
            if failed >= task.failures_left:
                break
        self._hand_over(is_task_over=True)
        return pause

    def _may_call(self, job_id: int | None) -> bool:
        self._channel.send(MayICall(job_id))
        return bool(self._channel.receive())

    def _hand_over(self, *, is_task_over: bool = False) -> None:
        if self._prompt:
            self._prompt.send()
        elif self._changes and self._unsent.count:
            self._changes.look_if_due(is_task_over=is_task_over)
            self._channel.send(self._unsent.drain(self._changes.names))
