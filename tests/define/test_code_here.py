"""Code that is defined in the tests themselves, and what is refused."""

import dataclasses
import random
import socket
import sys
import threading

import pytest

from registry import ChangedError, Registry
from registry.freezing.describe import origins

GUARD = threading.Lock()


@dataclasses.dataclass
class Box:
    value: object


@pytest.fixture
def reg(tmp_path):
    return Registry(tmp_path / "reg")


def test_a_function_from_a_test_does_not_bring_pytest_along(reg):
    @dataclasses.dataclass
    class Local:
        box: Box

    def f(box):
        return Local(Box([isinstance(box, Box), "pytest" in sys.modules]))

    assert list(reg.map(f, [Box(1)]).submit(workers=1).results()) == [Local(Box([True, False]))]


def test_an_argument_is_taken_as_its_class_is_at_each_map(reg):
    class Scale:
        factor = 1

    def read(scale):
        return scale.factor

    for Scale.factor in (1, 2):
        assert list(reg.map(read, [Scale()]).submit(workers=1).results()) == [Scale.factor]


def test_two_lambdas_need_two_names(reg):
    first, second = lambda x: x + 1, lambda x: x + 2
    reg.map(first, [1])
    with pytest.raises(ChangedError, match="name="):
        reg.map(second, [1])


def test_what_cannot_be_pickled_is_named(reg):
    lock = threading.Lock()
    with pytest.raises(TypeError, match="const guard can't be pickled"):
        reg.map(lambda x, guard, fine: x, [1], const={"fine": [1], "guard": [lock]})
    with pytest.raises(TypeError, match="variable lock of <lambda> can't be pickled"):
        reg.map(lambda x: lock.locked(), [1])
    with pytest.raises(TypeError, match="global GUARD can't be pickled"):
        reg.map(lambda x: GUARD.locked(), [1])
    assert len(reg.jobs) == 0


def test_a_shared_random_generator_gets_a_warning(reg):
    stream = random.Random(1)
    with pytest.warns(UserWarning, match="draw the same numbers"):
        reg.map(lambda x: stream.random(), [1])


def test_another_version_of_python_is_reported(reg, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(origins, "PYTHON", "3.9")
        jobs = reg.map(lambda x: x, [1])
    status = jobs.submit(workers=1).wait(progress=False)
    assert (status.done, status.failed) == (0, 0)
    assert all(word in str(status) for word in ("Python 3.9", f"Python {origins.PYTHON}", socket.gethostname()))


def test_a_missing_working_folder_is_reported(reg, tmp_path, monkeypatch):
    (folder := tmp_path / "gone").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        jobs = reg.map(lambda x: x, [1])
    folder.rmdir()
    status = str(jobs.submit(workers=1).wait(progress=False))
    assert str(folder) in status and socket.gethostname() in status
