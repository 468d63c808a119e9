"""What people reach for: parts of paths, lists of words, an initializer, a summary, and tables for pandas."""

from pathlib import Path

import pandas as pd
import pytest
from support import run_python, run_script

from registry import Registry, command


@pytest.mark.parametrize("shell", [False, True])
def test_parts_of_a_path_and_a_word_for_each_item(shell):
    parts = command("printf %s, {p.stem} {p.name} {p.parent} {p.suffix} {files*} x{n}", shell=shell)
    assert parts(p=Path("a b/c.tar.gz"), files=["1 2", "$(x)", 3], n=4) == "c.tar,c.tar.gz,a b,.gz,1 2,$(x),3,x4,"
    assert parts(p="c", files=[], n=4) == "c,c,.,,x4,"
    assert command("printf %s, {.} {/} {//} {/.}", shell=shell)("./d/e.txt") == "./d/e,e.txt,./d,e,"
    for template, words in (("ls -{files*}", "must stand alone"), ("ls {p.size}", "no placeholder")):
        with pytest.raises(ValueError, match=words):
            command(template, shell=shell)


def test_run_takes_j():
    Path("rows.csv").write_text("path\nd/a.txt\n")
    run_python("-m", "registry", "run", "reg", "echo {path.stem}", "rows.csv", "-j", "1")
    assert list(Registry("reg").results()) == ["a"]


def set_offset(value):
    global OFFSET
    OFFSET = value


def shifted(x):
    return x + OFFSET


def test_an_initializer_and_its_arguments_count_as_code(reg):
    for offset, options in ((10, {"max_workers": 1}), (20, {"n_jobs": -1})):
        with reg.executor(initializer=set_offset, initargs=(offset,), **options) as pool:
            assert list(pool.map(shifted, [1, 2])) == [offset + 1, offset + 2]
    assert len(reg.maps) == 2


def test_a_summary_is_one_job_and_a_series_has_fields(reg):
    def summary(fits):
        return sum(fits["slope"])

    for count, total in ((3, 3.0), (4, 6.0)):
        fits = reg.map(lambda n: pd.Series({"slope": float(n), "p": 0.5}), range(count))
        summed = reg.map(summary, const={"fits": fits.select("result.slope AS slope")}, seed=1)
        assert list(summed.submit(workers=1, unattended=False).results()) == [total]
    assert summed.reduce("result").item() == 6.0
    table = fits.reduce("n, result.p AS p")
    assert pd.DataFrame(table.head(2)).to_dict("list") == {"n": [0, 1], "p": [0.5, 0.5]}


def test_each_replay_of_a_call_runs_its_initializer():
    script = """
        from registry import Registry
        SCALE = 1
        def start():
            global SCALE
            SCALE = 10
        reg = Registry("reg")
        with reg.executor(1, initializer=start) as pool:
            pool.submit(lambda x: x * SCALE, 1).result()
        print({reg.debug(0) for _ in range(80)})
    """
    assert run_script(script) == "{10}"
