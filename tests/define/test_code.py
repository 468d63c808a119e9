"""Code as users bring it: scripts, notebooks and local modules, each run in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
from registry import Registry
reg = Registry({path!r})
def run(jobs):
    return list(jobs.submit(workers=1).results())
"""


class Project:
    def __init__(self, folder):
        self.folder, self.prelude = folder, PRELUDE.format(path=str(folder / "reg"))

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text))

    def python(self, *words, fails=False, stdin=None):
        done = subprocess.run(
            [sys.executable, "-B", *words], cwd=self.folder, input=stdin, capture_output=True, text=True, timeout=120
        )
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stderr if fails else done.stdout.strip()

    def script(self, text, name="run.py", fails=False):
        self.write(name, self.prelude + textwrap.dedent(text))
        return self.python(name, fails=fails)

    def command(self, text, fails=False):
        return self.python("-c", self.prelude + textwrap.dedent(text), fails=fails)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


OWN_TYPES = """
import dataclasses, enum, math

class Sign(enum.Enum):
    PLUS = 1
    MINUS = -1

@dataclasses.dataclass(frozen=True, slots=True)
class Inner:
    sign: Sign
    def flipped(self):
        return Sign(-self.sign.value)

@dataclasses.dataclass
class Outcome:
    value: float
    inner: Inner

def adder(n):
    return lambda x: x + n

def apply(f):
    return Outcome(math.fabs(f(3)), Inner(Sign.PLUS))

functions = [lambda x: x * 2, lambda x: x * 3, adder(10)]
answers = run(reg.map(apply, functions))
assert answers == list(map(apply, functions)), answers
print([answer.value for answer in answers], len(reg.jobs))
"""
ANSWERS = "[6.0, 9.0, 13.0] 3"


def test_a_file_and_a_command_are_the_same_code_and_its_results_outlive_it(project):
    assert project.script(OWN_TYPES) == ANSWERS
    os.remove(project.folder / "run.py")
    assert project.command("# moved down\n" + OWN_TYPES) == ANSWERS
    reader = """
        class Outcome(tuple):  # a namesake
            pass
        first, second, _ = reg.jobs.results()
        print(first, type(first.inner) is type(second.inner), first.inner.flipped())
    """
    assert project.command(reader) == "Outcome(value=6.0, inner=Inner(sign=<Sign.PLUS: 1>)) True Sign.MINUS"


def test_code_with_no_source_runs_and_is_recognised(project):
    for padding in ("", "\n# moved down\n"):
        assert project.python("-", stdin=project.prelude + padding + OWN_TYPES).strip() == ANSWERS


def test_a_notebook_cell_can_be_run_twice(project):
    from jupyter_client.manager import KernelManager

    environment = {**os.environ, "IPYTHONDIR": str(project.folder / "ipython")}
    # Not TCP: another process can take a port between its being chosen and the kernel's binding it.
    manager = KernelManager(transport="ipc", ip="kernel", connection_file=str(project.folder / "kernel.json"))
    manager.start_kernel(cwd=str(project.folder), env=environment)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        for cell in (project.prelude, OWN_TYPES, OWN_TYPES, "# again\n" + OWN_TYPES, "reg.reduce('count(*)')"):
            reply = client.execute_interactive(cell, timeout=120, output_hook=lambda message: None)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert project.script(OWN_TYPES) == ANSWERS


def test_queued_jobs_need_neither_the_script_nor_its_modules(project):
    project.write(
        "proj/helpers.py", "RATE = 1\ndef scale(x):\n    from pack.deep import DEEP\n    return x * RATE + DEEP"
    )
    project.write("proj/pack/__init__.py", "")
    project.write("proj/pack/deep.py", "from .deeper import DEEP")
    project.write("proj/pack/deeper.py", "DEEP = 100")
    project.write("proj/spaces/late.py", "import os\nPID = os.getpid()")
    project.write("lib/extra.py", "class Box:\n    def __init__(self, value):\n        self.value = value")
    project.write("data/x.txt", "1000")
    script = """
        import os, sys
        sys.path.append("lib")
        import extra, helpers
        def f(x):
            from spaces import late
            assert late.PID == os.getpid()
            return extra.Box(helpers.scale(x) + int(open("data/x.txt").read()))
        reg.map(f, [1, 2])
        assert "spaces.late" not in sys.modules
    """
    project.script(script, "proj/run.py")
    project.write("proj/helpers.py", "RATE = 2")
    for name in ("proj/run.py", "proj/pack/deeper.py", "proj/spaces/late.py", "lib/extra.py"):
        os.remove(project.folder / name)
    assert project.command("import os; os.chdir('lib'); print([box.value for box in run(reg.jobs)])") == "[1101, 1102]"


def test_what_the_driver_did_to_a_module_reaches_the_jobs(project):
    helpers = """
        import threading
        RATE, TABLE, NOTHING, LOCK = 1, {"a": 1}, object(), threading.Lock()
        BY_FUNCTION = 1
        BY_METHOD = int("1")
        class Client:
            def __init__(self):
                self.lock, self.limit = threading.Lock(), 1
        CLIENT = Client()
        class Config:
            level = 1
        class Argument:
            def __call__(self):
                return BY_METHOD
        def argument():
            return BY_FUNCTION
        def patched():
            return 1
        def look(given=NOTHING, table=TABLE):
            with LOCK:
                return [RATE, CLIENT.limit, TABLE["a"], table["a"], Config.level, patched(), given is NOTHING]
    """
    project.write("helpers.py", helpers)
    script = """
        import helpers
        from helpers import LOCK, NOTHING, look
        helpers.RATE = helpers.TABLE["a"] = helpers.Config.level = helpers.BY_FUNCTION = helpers.BY_METHOD = 2
        helpers.patched, helpers.CLIENT.limit = lambda: 2, 2
        def f(g):
            return str([g(), *look(), look(NOTHING)[-1], LOCK.locked()])
        print(*set(run(reg.map(f, [helpers.argument, helpers.Argument()]))))
    """
    assert project.script(script) == "[2, 2, 2, 2, 2, 2, 2, True, True, False]"
    error = project.script(
        "import helpers, threading\nhelpers.LOCK = threading.RLock()\nreg.map(helpers.look, [1])", fails=True
    )
    assert "TypeError: The script sets the global helpers.LOCK" in error


def test_a_class_from_a_module_is_the_same_class_on_the_way_there_and_back(project):
    shapes = """
        import dataclasses
        @dataclasses.dataclass
        class Side:
            n: int
            def twice(self):
                return [Side(2 * self.n)]
    """
    project.write("shapes.py", shapes)
    script = """
        import os, shapes
        jobs = reg.map(lambda side: side.twice(), [shapes.Side(1)])
        os.remove("shapes.py")
        print(run(jobs) == [[shapes.Side(2)]])
    """
    assert project.script(script) == "True"


def test_a_module_edited_after_its_import_runs_as_imported(project):
    project.write("helpers.py", "RATE = 1\ndef scale(x):\n    return x * RATE + 10\n")
    script = """
        import pathlib, warnings
        import helpers
        pathlib.Path("helpers.py").write_text("RATE = 2\\ndef scale(x):\\n    return x * RATE + 20\\n")
        with warnings.catch_warnings(record=True) as caught:
            print(run(reg.map(lambda x: helpers.scale(x), [1])), caught[0].message)
    """
    printed = project.script(script)
    assert printed.startswith("[11]") and "no longer has the scale that this process imported" in printed


def test_a_module_that_maps_as_it_is_imported_is_not_imported_by_workers(project):
    project.write("study.py", project.prelude + "def f(x):\n    return x + 1\nprint(run(reg.map(f, [1])))")
    assert project.python("-c", "import study") == "[2]"


def test_awkward_code_does_in_a_job_what_it_does_here(project):
    script = """
        import abc, collections, contextlib, functools, multiprocessing, typing, xml.dom.minidom

        @functools.cache
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n - 2)

        @functools.singledispatch
        def kind(x):
            return "other"
        kind.register(int, lambda x: "int")

        @contextlib.contextmanager
        def one():
            yield 1

        class Base(abc.ABC, typing.Generic[typing.TypeVar("T")]):
            @abc.abstractmethod
            def size(self): return len(MANY)
            @classmethod
            def child(cls): return Child()
        class Child(Base):
            def size(self): return super().size() + 1
            @functools.cached_property
            def cached(self): return 5
        class Pair(typing.NamedTuple):
            a: int
            b: int = 2
        MANY = [Pair(i) for i in range(20_000)]

        def counter():
            count = 0
            def add():
                nonlocal count
                count += 1
            return add, lambda: count
        add, read = counter()

        def f(method, pairs):
            before = read()
            add()
            with one() as x, multiprocessing.get_context(method).Pool(1) as pool:
                return str([
                    pool.map(fib, [20]), kind(1), kind(""), x, Base.child().size(), Child().cached, read() - before,
                    type(MANY[0]) is type(pairs[0]) is Pair, xml.dom.minidom.parseString("<a/>").firstChild.tagName,
                ])

        print(*set(run(reg.map(f, ["fork", "spawn"], const={"pairs": MANY[::-1]}))))
    """
    assert project.script(script) == "[[6765], 'int', 'other', 1, 20001, 5, 1, True, 'a']"


def test_a_class_made_in_a_function_is_recognised_by_a_second_run(project):
    script = """
        import dataclasses
        def f(x):
            return [KINDS[x](x)]
        def make(n):
            @dataclasses.dataclass
            class Local:
                x: int
                def get(self):
                    return n
            return Local
        KINDS = [make(0), make(1)]
        print(run(reg.map(f, [0, 1])) == [f(0), f(1)])
    """
    assert [project.script(script), project.script(script)] == ["True", "True"]


def test_large_values_are_stored_once_and_arrays_are_writable(project):
    script = """
        import numpy as np
        LONG = [float(i) for i in range(100_000)]
        def make(captured):
            return lambda x, data: str([x + {step}, len(LONG), captured.flags.writeable, data["X"].flags.writeable])
        const = {{"data": {{"X": np.arange(400_000.0)[::2], "step": {step}}}}}
        print(*run(reg.map(make(np.ones(200_000)), [1], const=const, name="step{step}")))
    """
    assert project.script(script.format(step=1)) == "[2, 100000, True, True]"
    assert project.script(script.format(step=2)) == "[3, 100000, True, True]"
    sizes = sorted(path.stat().st_size // 100_000 for path in (project.folder / "reg/objects").iterdir())
    assert sizes == [0, 0, 9, 16, 16]


def test_a_traceback_shows_the_lines_that_ran(project):
    project.write("helpers.py", "def check(x):\n    return 1 / x  # as frozen\n")
    project.script("import helpers\ndef f(x):\n    return helpers.check(x)  # in the script\nreg.map(f, [0])")
    project.write("helpers.py", "\n\n# edited\n")
    os.remove(project.folder / "run.py")
    error = project.command("run(reg.jobs)", fails=True)
    assert f'{project.folder / "helpers.py"}", line 2' in error
    assert "# as frozen" in error and "# in the script" in error


def test_debug_runs_the_frozen_code_and_leaves_this_process_as_it_was(project):
    project.write("sub/helpers.py", "def check(x):\n    return 1 / x  # as frozen\n")
    project.script("import os, helpers\nos.chdir('sub')\nreg.map(lambda x: helpers.check(x), [0])", "sub/run.py")
    project.write("helpers.py", "MINE = True")
    project.write("sub/helpers.py", "# edited")
    script = """
        import linecache, os, sys, traceback
        import helpers
        job = reg.reduce("SELECT job_id FROM jobs").item()
        def state():
            return os.getcwd(), sys.path[:], sys.meta_path[:], sys.modules["__main__"], sys.modules["helpers"]
        before = state()
        try:
            reg.debug(job)
        except ZeroDivisionError as error:
            linecache.checkcache()
            print(traceback.extract_tb(error.__traceback__)[-1].line, state() == before)
    """
    assert project.script(script) == "return 1 / x  # as frozen True"


def test_an_edited_helper_is_refused_kept_or_run_again(project):
    script = "import helpers\ndef f(x):\n    return x * helpers.RATE\nprint(run(reg.map(f, {}, on_change={!r})))"
    project.write("helpers.py", "RATE = 1")
    assert project.script(script.format([1], "error")) == "[1]"
    project.write("helpers.py", "RATE = 10")
    last_line = project.script(script.format([1, 2], "error"), fails=True).splitlines()[-1]
    assert "ChangedError" in last_line and "helpers.RATE" in last_line
    assert project.script(script.format([1, 2], "keep")) == "[1, 20]"
    assert project.script(script.format([1, 2], "rerun")) == "[1, 20]"
    project.write("helpers.py", "RATE = 100")
    assert project.script(script.format([1, 2], "rerun")) == "[100, 200]"


def test_a_module_named_like_this_library_does_not_shadow_it(project):
    project.write("lib/registry.py", "raise SystemExit('shadowed')")
    script = """
        import os, sys
        sys.path.insert(0, os.path.abspath("lib"))
        os.chdir("lib")
        def f(x):
            from registry import current_job
            return current_job().attempt
        print(run(reg.map(f, [1])))
    """
    assert project.script(script) == "[1]"
