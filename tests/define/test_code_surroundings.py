"""A call gets what the script has around it: its settings, and the globals that only strings name."""

import ast
import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from faults.kit import workers_end
from support import files_in, run_python, run_script, write_script

from registry import Registry, grid
from registry.freezing.describe.strings import named_in_strings

SETTINGS = """
import decimal, logging, sys, warnings
import numpy as np, pandas as pd, sklearn
from sklearn.exceptions import ConvergenceWarning
from registry import Registry

class Mine(UserWarning):
    pass

sys.setrecursionlimit(5000)
decimal.getcontext().prec = 50
decimal.getcontext().traps[decimal.DivisionByZero] = False
np.seterr(divide="raise")
np.set_printoptions(precision=2, formatter={"int": lambda n: f"#{n}"})
pd.set_option("display.max_rows", 7)
sklearn.set_config(transform_output="pandas")
for category in (Mine, ConvergenceWarning):
    warnings.simplefilter("error", category)
warnings.filterwarnings("ignore", "harmless", ConvergenceWarning)
logging.basicConfig(level=logging.INFO, filename="study.log", format="{levelname}!{message}", style="{")
logging.getLogger("quiet").setLevel(logging.ERROR)

def raises(*warning):
    try:
        warnings.warn(*warning)
    except Warning:
        return True
    return False

def look(x):
    if x == 0:
        return sorted({"pandas", "sklearn"} & set(sys.modules))
    import numpy as np, pandas as pd, sklearn.exceptions as errors, sklearn
    logging.getLogger("study").info("record %s", x)
    logging.getLogger("study").debug("too low")
    logging.getLogger("quiet").warning("too low")
    return repr([
        sys.getrecursionlimit(), decimal.Decimal(1) / 7, decimal.Decimal(1) / 0, np.geterr(), np.array([1 / 3]),
        np.arange(2), pd.get_option("display.max_rows"), sklearn.get_config(), raises("x", Mine),
        raises("x", errors.ConvergenceWarning), raises("harmless", errors.ConvergenceWarning),
    ])

reg = Registry("reg")
imported, seen = reg.map(look, [0, 1]).submit(1).results()
assert seen == look(1), seen
assert imported == [], imported
assert reg.log(1) == "INFO!record 1\\n", reg.log(1)
"""


def test_a_call_has_the_scripts_settings_and_nothing_is_imported_for_them():
    assert run_python(write_script(SETTINGS)).stderr == ""
    workers_end()
    before = files_in("reg")
    run_script(SETTINGS)
    assert files_in("reg") == before


def test_matplotlibs_settings_travel(reg):
    matplotlib = pytest.importorskip("matplotlib")

    def width(x):
        import matplotlib

        return matplotlib.rcParams["lines.linewidth"]

    with matplotlib.rc_context({"lines.linewidth": 9}):
        assert list(reg.map(width, [0]).submit().results()) == [9]


def test_settings_are_no_code_but_a_reset_job_gets_the_latest(reg):
    def mode(x):
        return np.geterr()["under"]

    assert list(reg.map(mode, [0]).submit().results()) == ["ignore"]
    with np.errstate(under="raise"):
        jobs = reg.map(mode, [0])
    assert list(jobs.results()) == ["ignore"]
    jobs.reset()
    assert list(jobs.submit().results()) == ["raise"]
    assert reg.debug(0) == "raise" and np.geterr()["under"] == "ignore"


def test_new_jobs_get_the_order_that_their_map_was_given():
    def keys(x, steps):
        return "".join(steps)

    def mapped(x, order):
        jobs = Registry("reg").map(keys, [x], const={"steps": dict.fromkeys(order)}, on_change="keep")
        return list(jobs.submit().results())

    assert mapped(0, "ab") + mapped(1, "ba") == ["ab", "ba"]
    workers_end()
    before = files_in("reg")
    assert mapped(1, "ba") == ["ba"] and files_in("reg") == before


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("ols('y ~ centre(np.log(x)) + C(g, levels=K)')", "K centre np"),
        ("ols(f'{v} ~ centre({v}) + np.log({v})')", "centre np"),
        ("ols('y ~ ' + ' + '.join(f'centre({c})' for c in v))", "centre"),
        ("dmatrix('centre(x) + K')", "K centre"),
        ("v.query('x >= @K and start > 1')", "K"),
        ("v.eval('x * K')", "K"),
        ("eval('K') + eval(f'centre({v})')", "K centre"),
        ("globals()['K'], '{start:.2f} s'.format(**globals())", "K start"),
        ("duckdb.sql('SELECT start FROM K')", "K"),
        ("print('start', 'the start of K', 'took ~ 5 s from start', '~/start', 'me@start.org', 'centre(x)')", ""),
        ("v.eval(), {'start': 1}", ""),
        ("(K := 1), v.query('x > @K')", ""),
    ],
)
def test_a_word_counts_only_in_a_string_that_is_code(body, named):
    namespace = {"np": np, "K": 1, "centre": abs, "start": 0.0}
    exec(f"def f(v):\n 'y ~ start'\n return {body}", namespace)
    assert " ".join(sorted({name for _, name in named_in_strings(namespace["f"]).globals})) == named


NAMES = """
import threading, time
import numpy as np, pandas as pd
from registry import Registry

LIMIT, SCALE, SHIFT, FLOOR = {}
QUERY = "x >= @LIMIT"
lock, started, huge = threading.Lock(), time.time(), np.zeros(1 << 26)
frame = pd.DataFrame(dict(x=range(10)))

def scaled(x):
    return x * SCALE
def shifted(x):
    return x + SHIFT
def from_global(i):
    label = "started", "y ~ lock + huge"
    return len(frame.query(QUERY))
def from_eval(i):
    return eval("int(np.sqrt(scaled(8)))")
def from_argument(formula):
    return eval(formula.partition("~")[2])
def above(n):
    return len(frame.query("x >= @FLOOR"))
def from_function(function):
    return function(1)

reg = Registry("reg")
maps = [(from_global, [0]), (from_eval, [0]), (from_argument, ["y~shifted(1)"]), (from_function, [above])]
jobs = [reg.map(*pair, on_change="rerun") for pair in maps]
reg.map(from_argument, ["y~scaled(0)"], on_change="rerun")
new = reg.status().new
reg.submit(workers=1)
print([new, *(value for some in jobs for value in some.results())])
"""


def test_globals_that_strings_name_are_shipped_and_tracked():
    def run(*values):
        return ast.literal_eval(run_script(NAMES.format(values)))

    assert run(1, 2, 3, 4) == [5, 9, 4, 4, 6]
    assert run(1, 2, 3, 4) == [0, 9, 4, 4, 6]
    assert run(5, 8, 4, 7) == [5, 5, 8, 5, 3]


def test_a_time_magic_is_no_change():
    script = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        cell = "def f(x):\\n    return x + {}\\njobs = Registry('reg').map(f, [1], on_change='rerun')\\n"
        shell.run_cell("from registry import Registry").raise_error()
        for text in (cell.format(1), "%%time\\n" + cell.format(1), "%%capture\\n%%time\\n" + cell.format(1),
                     "%%time\\n" + cell.format(2), cell.format(2)):
            shell.run_cell(text, store_history=True).raise_error()
            jobs = shell.user_ns["jobs"]
            print("seen", jobs.status().new, *jobs.submit().results())
    """
    lines = run_script(script, env={"IPYTHONDIR": "ipython"}).splitlines()
    assert [line[5:] for line in lines if line.startswith("seen")] == ["1 2", "0 2", "0 2", "1 3", "0 3"]


class Simulator:
    def __init__(self):
        self.parts = {"noise": np.random.default_rng(3)}

    def sample(self, rep):
        return self.parts["noise"].normal()


def draw(source, rep=0):
    return source


def drawing(stream):
    return lambda x=0: stream.random()


@pytest.mark.parametrize(
    ("fn", "args", "const", "place"),
    [
        (Simulator().sample, [1], {}, r"the object of the method sample \(at .parts\['noise'\]\)"),
        (draw, [1], {"rep": SimpleNamespace(bits=np.random.PCG64())}, r"the const rep \(at .bits\)"),
        (draw, [1], {"rep": np.random.RandomState().normal}, "normal|const rep"),
        (drawing(random.Random(1)), [1], {}, "the variable stream of <lambda>"),
        (draw, [Simulator()] * 2, {}, r"the argument source \(at .parts"),
        (draw, grid(source=[np.random.default_rng(1)], rep=range(2)), {}, "the argument source"),
        (draw, grid(source=[drawing(random.Random(1))], rep=range(2)), {}, "stream of <lambda>, which the argument"),
    ],
)
def test_a_shared_generator_is_named_once(reg, fn, args, const, place):
    with pytest.warns(UserWarning, match=place) as said:
        reg.map(fn, args, const=const, seed=1)
    assert len(said) == 1 and "current_job().rng" in str(said[0].message)


def test_ordinary_randomness_gets_no_warning(reg):
    from scipy.stats import norm
    from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor

    fitted = GradientBoostingRegressor(n_estimators=2, random_state=0).fit([[0], [1]], [0, 1])
    ordinary = [fitted, RandomForestRegressor(random_state=0), norm(1, 2), np.random.normal, random.SystemRandom]
    one_each = np.random.default_rng(1).spawn(3)
    with warnings.catch_warnings(action="error"):
        reg.map(draw, [1], const={"rep": [ordinary, one_each]}, seed=1)
        reg.map(draw, grid(source=ordinary, rep=range(2)), name="in a grid")
        reg.map(draw, [*one_each, Simulator(), Simulator(), drawing(random.Random(1))], name="one each")
