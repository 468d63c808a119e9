"""A secret from the environment is in no file of a registry, and a new value is no change."""

import io
import os
import pickle
import re
import subprocess
import sys
import tarfile
import threading
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from faults.kit import workers_end
from support import ROOT

from registry import Registry, RegistryError, grid, groups
from registry.base import secrets
from registry.freezing import pickled_secrets

START = "-".join(["sk", "made"])  # this file is frozen too, so it must not spell a key
NAME, OLD, NEW = "MADE_UP_API_KEY", f"{START}-up-1111a", f"{START}-up-longer-2222b"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv(NAME, OLD)


def unpacked(data):
    """The bytes, and those of every compressed stream in them: Arrow's buffers, and the copies of classes."""
    yield data
    for found in re.finditer(rb"\x78\x01", data):
        with suppress(zlib.error):
            yield from unpacked(zlib.decompressobj().decompress(data[found.start() :]))
    for codec, magic in ("zstd", b"\x28\xb5\x2f\xfd"), ("lz4", b"\x04\x22\x4d\x18"):
        for found in re.finditer(re.escape(magic), data):
            size = int.from_bytes(data[found.start() - 8 : found.start()], "little")  # Arrow writes it in front
            if size < 1 << 30:  # or the mark is there by chance, or within another stream
                yield from unpacked(pa.CompressedInputStream(pa.BufferReader(data[found.start() :]), codec).read(size))


def contents(path):
    data = path.read_bytes()
    if data.startswith(b"PAR1"):
        table = pq.read_table(path)
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as stream:
            stream.write_table(table)
        data += sink.getvalue().to_pybytes()
    return b"".join(unpacked(data))


def leaks():
    workers_end()  # or the draft of a last heartbeat may go between being listed and being read
    spellings = re.compile(b"|".join(re.escape(START.encode(encoding)) for encoding in ("ascii", "utf-32-le")))
    return [path for path in Path().rglob("*") if path.is_file() and spellings.search(contents(path))]


def test_the_search_for_leaks_sees_through_compression():
    table = pa.table({"cell": [zlib.compress(np.array([OLD] * 50).tobytes(), 1)] * 50})
    pq.write_table(table, "parquet", compression="zstd")
    for codec in "zstd", "lz4":
        with pa.ipc.new_stream(codec, table.schema, options=pa.ipc.IpcWriteOptions(compression=codec)) as stream:
            stream.write_table(table)
    assert sorted(map(str, leaks())) == ["lz4", "parquet", "zstd"]


def run(script, key, *arguments, **variables):
    Path("script.py").write_text(script)
    command = [sys.executable, "-B", "script.py", *arguments]
    environment = os.environ | {NAME: key} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("HF_TOKEN", "abcdefgh", True),
        ("db_password", "abcdefgh", True),
        ("PASS", "abcdefgh", True),
        ("CLIENT_SECRET", "abcdefg", False),
        ("API_KEY", "abcdefg1", True),
        ("SORT_KEY", "timestamp", False),
        ("MONKEY", "abcdefg1", False),
        ("TOKEN_URL", "abcdefg1", False),
        ("SSH_TOKEN", sys.executable, False),
    ],
)
def test_which_variables_are_secrets(name, value, expected):
    assert secrets.is_secret(name, value) is expected


def test_a_pickle_takes_the_value_of_whoever_loads_it(monkeypatch):
    def holders(key):
        text = f"Bearer {key}é"
        return [text, text, {key: {key}}, key.encode(), bytearray(key.encode()), Path(key), "x" * 100_000 + key]

    data = pickled_secrets.concealed(pickle.dumps(holders(OLD), 5))
    assert OLD.encode() not in data
    monkeypatch.setenv(NAME, NEW)
    loaded = pickle.loads(data)
    assert loaded == holders(NEW)
    assert list(map(type, loaded)) == list(map(type, holders(NEW)))


@pytest.mark.parametrize("make", [np.array, lambda texts: pd.array(texts, "string[pyarrow]")])
def test_an_array_is_never_garbled_by_a_value_of_another_length(monkeypatch, make):
    data = pickled_secrets.concealed(pickle.dumps(make([OLD, "b"]), 5))
    assert not pickled_secrets.name_in(data)
    monkeypatch.setenv(NAME, OLD.upper())
    assert list(pickle.loads(data)) == [OLD.upper(), "b"]
    monkeypatch.setenv(NAME, NEW)
    with pytest.raises(RegistryError, match="another length"):
        pickle.loads(data)


HELPER = """
import os
TOKEN = os.environ["MADE_UP_API_KEY"]
SETTINGS = {"key": None}
print("importing with", TOKEN, file=__import__("sys").stderr)
"""

HOLDERS = """
import logging, os, sys, warnings, helper
from registry import Registry, command
KEY = os.environ["MADE_UP_API_KEY"]
RAW, MANY, ENV = b"Bearer " + KEY.encode(), [KEY, *map(str, range(30_000))], {"N": 1, "K": KEY}
helper.SETTINGS["key"] = KEY
logging.basicConfig(format=KEY + " %(message)s")

class Client:
    def __init__(self):
        self.url = f"https://example.invalid/?key={KEY}"

class Refused(Exception):
    def again(self):
        return KEY

CLIENT = Client()

def ask(n, given, default=KEY):
    print("x" * 32_758 + KEY + "x" * 70_000)  # the log is cut within it
    logging.error("asking")
    warnings.warn(f"old {KEY}")
    if n == 0:
        raise Refused(KEY, RAW)
    held = KEY, RAW.decode(), MANY[0], ENV["K"], helper.TOKEN, helper.SETTINGS["key"], CLIENT.url, given, default
    return "".join({text[-1] for text in held})

reg, count = Registry("r"), int(sys.argv[1])
asked = reg.map(ask, range(count), const={"given": KEY})
echoed = reg.map(command(f"sh -c 'echo $0 >&2; echo $0 | tail -c2' {KEY} {{}}"), range(1, count))
setup = ["set -x", f"export SAME='{KEY}'", 'test "$SAME" = "$MADE_UP_API_KEY"']
reg.submit(workers=1, resources={"setup": setup, "account": KEY}).report("report.html")
print(*asked.results(default="-"), *echoed.results())
"""


def test_whatever_holds_a_secret_gets_the_workers_own_and_no_file_has_it():
    Path("helper.py").write_text(HELPER)
    assert run(HOLDERS, OLD, "2") == "- a a"
    assert run(HOLDERS, NEW, "3") == "- a b a b"
    assert leaks() == []
    shown = f"${{{NAME}}}"
    assert shown in str(Registry("r").errors().to_arrow().to_pydict())
    assert shown in Path("report.html").read_text()
    log = next(Path("r").glob("runs/*/logs/*")).read_text()
    assert f"SAME={shown}" in log
    assert f"importing with {shown}" in log


def same(x, key=None):
    return x


def test_a_worker_that_lacks_the_variable_says_so(reg, monkeypatch):
    jobs = reg.map(same, [1], const={"key": os.environ[NAME]})
    monkeypatch.delenv(NAME)
    with pytest.raises(RegistryError, match=f"{NAME} is not set"):
        list(jobs.submit(workers=1).results())


def refuse(holder):
    key = os.environ[NAME]
    parts = {
        "large": [key, "x" * 100_000],
        "unpicklable": [key, threading.Lock()],
        "numpy text": np.array([key, "b"]),
        "numpy bytes": np.array([key.encode()]),
        "arrow": pa.array([key, "b"]),
    }
    raise ValueError(f"no {key}", parts[holder])


def test_a_stored_exception_has_the_name_whatever_part_holds_the_secret(reg):
    with reg.executor(workers=1) as pool:
        holders = "large", "unpicklable", "numpy text", "numpy bytes", "arrow"
        errors = [future.exception() for future in [pool.submit(refuse, holder) for holder in holders]]
    for error in errors:
        assert (type(error), error.args[0]) == (ValueError, f"no ${{{NAME}}}")
        assert f"${{{NAME}}}" in str(error.args[1])
    assert leaks() == []


def test_a_failed_setup_line_is_shown_without_the_secret(reg):
    jobs = reg.map(same, [1])
    with pytest.raises(RegistryError, match=rf"refused \$\{{{NAME}\}}"):
        list(jobs.submit(workers=1, resources={"setup": f"echo refused ${NAME}; false"}).results())
    assert leaks() == []


def test_a_new_argument_that_holds_a_secret_is_refused(reg, monkeypatch):
    key = os.environ[NAME]
    table = pd.DataFrame({"x": [1], "text": [key]})
    for arguments in (["a", f"?key={key}"], [key.encode()], [[key]], [{"a": (1, key)}], grid(x=[1, 2], key=[key])):
        with pytest.raises(ValueError, match=f"holds the value of {NAME}"):
            reg.map(same, arguments)
    with pytest.raises(ValueError, match=f"holds the value of {NAME}"):
        reg.map(same, groups(table, "x"))
    assert (len(reg), leaks()) == (0, [])
    with monkeypatch.context() as earlier:
        earlier.delenv(NAME)
        reg.map(same, [key])
    assert len(reg.map(same, [key, "new"])) == 2


def test_a_stages_query_names_the_secret(reg):
    key, first = os.environ[NAME], reg.map(same, [1], name="first")
    query = first.select(f"length(?) + length('{key}') AS x", params=[key])
    assert list(reg.map(same, query).submit(workers=1, unattended=False).results()) == [2 * len(key)]
    assert leaks() == []


EDITED = """
import os, sys
from registry import Registry
if sys.argv[1] == "unknown":  # so it is stored as release two stored it
    KEY = os.environ.pop("MADE_UP_API_KEY")
else:
    KEY = os.environ["MADE_UP_API_KEY"]
STEP = int(sys.argv[2])

def ask(n):
    return len(KEY) + STEP

reg = Registry("r")
jobs = reg.map(ask, [1], on_change=sys.argv[3])
print(jobs.status().done)
jobs.submit(workers=1, unattended=False).wait()
reg.clean(older_than=0)
"""


def test_a_stored_secret_goes_when_the_script_has_run_again():
    assert run(EDITED, OLD, "unknown", "1", "error") == "0"
    assert run(EDITED, OLD, "unknown", "2", "rerun") == "0"
    assert len(leaks()) == 2
    assert run(EDITED, OLD, "known", "2", "error") == "1"
    assert leaks() == []
    assert run(EDITED, NEW, "known", "2", "error") == "1"


EXECUTOR = """
import functools, os, sys
from registry import Registry
KEY = os.environ["MADE_UP_API_KEY"]

def by_global(n): return KEY[-1]
def by_default(n, key=KEY): return key[-1]
def given(n, key): return key[-1]
def closure(key): return lambda n: key[-1]

class Client:
    def __init__(self): self.key = KEY
    def ask(self, n): return self.key[-1]

with Registry("r").executor(workers=1) as pool:
    for fn in by_global, by_default, functools.partial(given, key=KEY), closure(KEY), Client().ask:
        print("".join(pool.map(fn, range(int(sys.argv[1])))), end=" ")
    for argument in KEY, [KEY, "x" * 100_000]:
        assert "holds the value of MADE_UP_API_KEY" in str(pool.submit(given, 0, argument).exception())
"""


def test_an_executors_calls_name_the_secret():
    assert run(EXECUTOR, OLD, "1") == "a a a a a"
    assert run(EXECUTOR, NEW, "2") == "ab ab ab ab ab"
    assert leaks() == []


FORMAT_2 = "5b3cb2d"

STUDY = """
import os
from registry import Registry, command
KEY = os.environ["MADE_UP_API_KEY"]

def note(n):
    with open("calls", "a") as calls:
        calls.write(".")

def ask(n, given, default=KEY): return note(n) or n + len(KEY + given + default)
def stage(size): return note(size) or KEY[-1]
def by_global(n): return note(n) or KEY[-1]

reg = Registry("r")
asked = reg.map(ask, [1], const={"given": KEY})
staged = reg.map(stage, asked.select("result AS size"))
echoed = reg.map(command(f"sh -c 'printf . >>calls; echo $0 | tail -c2' {KEY} {{}}"), [1])
reg.submit(workers=1, unattended=False).wait()
with reg.executor(workers=1) as pool:
    print(*asked.results(), *staged.results(), *echoed.results(), *pool.map(by_global, [1]))
reg.clean(older_than=0)
"""


def test_a_released_registry_recomputes_nothing_and_is_rid_of_its_secret(tmp_path_factory):
    site = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", FORMAT_2, "registry", "backends"])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(site, filter="data")
    (site / "backends").rename(site / "registry_backends")
    answers = run(STUDY, OLD, PYTHONPATH=str(site))
    assert len(leaks()) == 4
    assert Registry("r", readonly=True).status().done == 4
    assert run(STUDY, OLD) == answers
    assert leaks() == []
    assert run(STUDY, NEW) == answers
    assert Path("calls").read_text() == "...."
    assert Registry("r").verify().ok


def test_the_command_hides_a_secret_in_a_word_that_it_refuses(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "made-up-value-123")
    Path("m.py").write_text("def f(x): pass"), Path("p.csv").write_text("x\n1\n")
    words = ["map", "reg", "m.py:f", "p.csv", "--const", "made-up-value-123"]
    refused = subprocess.run([sys.executable, "-m", "registry", *words], capture_output=True, text=True)
    assert "MY_TOKEN" in refused.stderr and "made-up" not in refused.stderr
