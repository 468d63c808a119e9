"""A job's random streams. Each takes its own part of a hash of the job's seed, so they are independent.

`random`, NumPy, torch and `current_job().rng` have the four quarters of one hash. Numba's two have halves of another.
Each NumPy generator that a call makes without a seed has a hash of its own.
"""

import itertools
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import blake2b
from typing import Any

import pyarrow as pa

from registry.base import internals
from registry.freezing import import_hooks
from registry.store.arguments import REPEAT
from registry.store.format.maps import Shape, Version
from registry.values.arrays import columns_of
from registry.values.decode import argument_encodings
from registry.values.identity import argument_prefix, job_seed, seed_mark
from registry.values.names import ARGUMENT, by_name


def job_seeds(version: Version, table: pa.Table) -> list[bytes]:
    assert version.seed is not None
    columns, length = columns_of(table), len(table)
    cells = by_name(columns, ARGUMENT)
    shape = version.shape or Shape()
    marks = {added.name: {value.mark for value in added.values} for added in shape.added if added.name in cells}

    def encodings(name: str) -> list[bytes]:
        prefix = argument_prefix(shape.first_name(name))
        if name not in marks:
            return argument_encodings(cells[name], length, prefix)
        own = argument_encodings(cells[name], length)
        seeded = {each: b"" if seed_mark(each) in marks[name] else prefix + each for each in set(own)}
        return list(map(seeded.__getitem__, own))

    names = sorted({*version.arguments, *marks} if version.seed_by is None else version.seed_by, key=shape.first_name)
    rows = zip(*map(encodings, names), [b""] * length, strict=True)
    repeats = columns[REPEAT].to_pylist() if REPEAT in columns else [0] * length
    return [job_seed(version.seed, b"".join(row), repeat or 0) for row, repeat in zip(rows, repeats, strict=True)]


def _seed_numpy(module: Any, streams: bytes) -> None:
    module.seed(sys.modules["numpy"].frombuffer(streams, "<u4", 4, 16))


def _seed_torch(module: Any, streams: bytes) -> None:
    module.manual_seed(int.from_bytes(streams[32:40], "little"))


def _seed_numba(module: Any, streams: bytes) -> None:
    own = blake2b(streams, digest_size=32).digest()
    internals.seed_numba(own[:16], own[16:])


_ENTROPY = "numpy.random.bit_generator"  # whose `randbits` seeds every generator that is given no seed
_system_bits = random.SystemRandom().getrandbits
_CALLERS = ("registry.worker.child.calls.single", "registry.worker.replay")
_LIBRARIES: dict[str, Callable[[Any, bytes], None]] = {
    "numpy.random": _seed_numpy,
    "torch": _seed_torch,
    internals.NUMBA_HELPERS: _seed_numba,
}


class Streams:
    """Seeds the global generators, also those of libraries that the call itself is about to import."""

    def __init__(self) -> None:
        self._streams = b""
        self._generators = itertools.count()
        self._process = os.getpid()

    def install(self) -> None:
        """From now on, libraries that are imported and generators that are made take their seeds from here."""
        for name in _LIBRARIES:
            import_hooks.when_imported(name, partial(self._seed_library, name))
        import_hooks.when_imported(_ENTROPY, lambda: setattr(sys.modules[_ENTROPY], "randbits", self._entropy))

    def _seed_library(self, name: str) -> None:
        if self._streams:
            _LIBRARIES[name](sys.modules[name], self._streams)

    def _entropy(self, bits: int) -> int:
        # Forked copies would all count alike, and an import happens in whichever job comes first.
        if not self._streams or os.getpid() != self._process or _is_importing():
            return _system_bits(bits)
        own = blake2b(b"%s%x" % (self._streams, next(self._generators)), person=b"generators").digest()
        return int.from_bytes(own[: bits // 8], "little")

    def seed(self, seed: bytes) -> None:
        next(self.seed_each([seed]))

    def seed_each(self, seeds: Iterable[bytes]) -> Iterator[int]:
        """Counts from 0, and seeds with the next seed at each step."""
        generator: Any = random.seed.__self__  # type: ignore[attr-defined]
        seed_random, number = internals.seed_generator, int.from_bytes
        modules, module_count, loaded = sys.modules, 0, []
        for count, seed in enumerate(seeds):
            self._streams = streams = blake2b(seed).digest()
            self._generators = itertools.count()
            seed_random(generator, number(streams[:16], "little"))
            generator.gauss_next = None
            if len(modules) != module_count:
                module_count = len(modules)
                loaded = [(seed_it, modules[name]) for name, seed_it in _LIBRARIES.items() if modules.get(name)]
            for seed_it, module in loaded:
                seed_it(module, streams)
            yield count


def _is_importing() -> bool:
    """Whether the call is in an import. One that began before the call, as of a test or a script, doesn't count."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in _CALLERS:
        if internals.is_import_machinery(frame):
            return True
        frame = frame.f_back
    return False


@contextmanager
def seeded(seed: bytes) -> Iterator[None]:
    """Seed the global generators for one call in the user's own process, then put theirs back."""
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    random_state = random.getstate()
    numpy_state = numpy.get_state() if numpy else None
    torch_state = torch.get_rng_state() if torch else None
    numba_states = internals.numba_states()
    streams = Streams()
    streams.seed(seed)
    try:
        with import_hooks.for_a_while():
            streams.install()
            yield
    finally:
        if _ENTROPY in sys.modules:
            vars(sys.modules[_ENTROPY])["randbits"] = _system_bits
        random.setstate(random_state)
        if numpy:
            numpy.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)
        internals.restore_numba_states(numba_states)
