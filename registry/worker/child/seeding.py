"""A job's random streams. Each takes its own part of a hash of the job's seed, so they are independent.

`random`, NumPy, torch and `current_job().rng` have the four quarters of one hash. Numba's two have halves of another.
Each NumPy generator that a call makes without a seed has a hash of its own.
"""

import _random
import importlib.util
import itertools
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any

import pyarrow as pa

from registry.freezing import import_hooks
from registry.store.arguments import REPEAT
from registry.store.maps import Version
from registry.values.arrays import columns_of
from registry.values.decode import argument_encodings
from registry.values.identity import job_seed
from registry.values.names import ARGUMENT, by_name


def job_seeds(version: Version, table: pa.Table) -> list[bytes]:
    assert version.seed is not None
    columns, length = columns_of(table), len(table)
    cells = by_name(columns, ARGUMENT)
    names = sorted(version.arguments if version.seed_by is None else version.seed_by)
    rows = zip(*(argument_encodings(name, cells[name], length) for name in names), [b""] * length, strict=True)
    repeats = columns[REPEAT].to_pylist() if REPEAT in columns else [0] * length
    return [job_seed(version.seed, b"".join(row), repeat or 0) for row, repeat in zip(rows, repeats, strict=True)]


def _seed_numpy(module: Any, streams: bytes) -> None:
    module.seed(sys.modules["numpy"].frombuffer(streams, "<u4", 4, 16))


def _seed_torch(module: Any, streams: bytes) -> None:
    module.manual_seed(int.from_bytes(streams[32:40], "little"))


def _seed_numba(module: Any, streams: bytes) -> None:
    # Its public way to seed is a compiled function, which would take each child a second to compile.
    own = blake2b(streams, digest_size=32).digest()
    for state, key in zip(_numba_states(module), (own[:16], own[16:]), strict=True):
        module.rnd_seed(state, key)


def _numba_states(module: Any) -> tuple[int, int]:
    return module.rnd_get_py_state_ptr(), module.rnd_get_np_state_ptr()


_NUMBA = "numba._helperlib"
_ENTROPY = "numpy.random.bit_generator"  # whose `randbits` seeds every generator that is given no seed
_system_bits = random.SystemRandom().getrandbits
_CALLERS = ("registry.worker.child.single_calls", "registry.worker.replay")
_LIBRARIES: dict[str, Callable[[Any, bytes], None]] = {
    "numpy.random": _seed_numpy,
    "torch": _seed_torch,
    _NUMBA: _seed_numba,
}


class Streams:
    """Seeds the global generators, also those of libraries that the call itself is about to import."""

    def __init__(self) -> None:
        self._streams = b""
        self._finding = False
        self._generators = itertools.count()
        self._process = os.getpid()

    def install(self) -> None:
        """From now on, libraries that are imported and generators that are made take their seeds from here."""
        sys.meta_path.insert(0, self)
        import_hooks.when_imported(_ENTROPY, lambda: setattr(sys.modules[_ENTROPY], "randbits", self._entropy))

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
        seed_random, number = _random.Random.seed, int.from_bytes  # `random.seed`, less its checks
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

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _LIBRARIES or self._finding or not self._streams:
            return None
        self._finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_seed(module: Any) -> None:
                execute(module)
                _LIBRARIES[name](module, self._streams)

            spec.loader.exec_module = execute_and_seed
        return spec


def _is_importing() -> bool:
    """Whether the call is in an import. One that began before the call, as of a test or a script, doesn't count."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in _CALLERS:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return True
        frame = frame.f_back
    return False


@contextmanager
def seeded(seed: bytes) -> Iterator[None]:
    """Seed the global generators for one call in the user's own process, then put theirs back."""
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    states = random.getstate(), numpy and numpy.get_state(), torch and torch.get_rng_state()
    numba: Any = sys.modules.get(_NUMBA)
    compiled = {state: numba.rnd_get_state(state) for state in _numba_states(numba)} if numba else {}
    streams = Streams()
    streams.seed(seed)
    try:
        with import_hooks.for_a_while():
            streams.install()
            yield
    finally:
        sys.meta_path.remove(streams)
        if _ENTROPY in sys.modules:
            vars(sys.modules[_ENTROPY])["randbits"] = _system_bits
        random.setstate(states[0])
        if numpy:
            numpy.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])
        for state, value in compiled.items():
            numba.rnd_set_state(state, value)
