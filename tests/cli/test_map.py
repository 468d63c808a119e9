import os
from pathlib import Path

import pytest
from support import run_script, write_script


def test_a_whole_study_needs_no_driver(batchreg, inputs):
    mapped = batchreg.json("map", "runs/a", "model.py:fit", "params.csv", "--const", "scale=10", "--name", "tens")
    assert mapped == {"map": "tens", "jobs": 12, "added": 12}
    os.remove("model.py")
    assert batchreg.json("submit", "runs/a", "--where", "n < 5", "--workers", 1) == {"submitted": 8}
    answer = batchreg.json("query", "runs/a", "sum(result) AS total", "--by", "method", "--where", "n < 5")
    assert answer == [{"method": "lasso", "total": 100}, {"method": "ols", "total": 100}]


def test_mapping_again_adds_only_new_rows_and_notices_changed_code(batchreg, study):
    with open("params.csv", "a") as file:
        file.write("7,ols\n")
    done = batchreg("map", "study", "model.py:fit", "params.csv")
    assert (done.stdout, done.stderr) == ("", "Mapped 'fit' over 13 rows, and added 1 job.\n")
    Path("model.py").write_text(Path("model.py").read_text().replace("n * scale", "-n * scale"))
    assert "--on-change rerun" in batchreg.refusal("map", "study", "model.py:fit", "params.csv", code=1)
    batchreg("map", "study", "model:fit", "params.csv", "--on-change", "rerun")
    assert batchreg.counts("study") == {"total": 13, "new": 13}


def test_a_script_that_imports_the_function_makes_the_same_map(study):
    script = """
        from model import fit
        from registry import Registry
        print(Registry("study").map(fit, "params.csv").status().done)
    """
    assert run_script(script) == "10"


@pytest.mark.parametrize("name", ["code/my model.py", "code/registry.py"])
def test_any_file_name_will_do_and_what_the_file_prints_is_no_data(batchreg, inputs, name):
    write_script("OFFSET = 100", "code/helper.py")
    source = """
        import random
        import helper
        print("loading")
        def draw(n, method, label):
            return {"shifted": n + helper.OFFSET, "label": label, "u": random.random()}
    """
    write_script(source, name)
    options = ["--const", "label=a=b", "--seed", 1, "--seed-by", "n"]
    assert batchreg.json("map", "runs", f"{name}:draw", "params.csv", *options)["added"] == 12
    batchreg("submit", "runs", "--workers", 1, "--chunks", 1)
    answer = batchreg.json("query", "runs", "max(shifted) AS most, min(label) AS label, count(DISTINCT u) AS draws")
    assert answer == [{"most": 106, "label": "a=b", "draws": 6}]


@pytest.mark.parametrize(
    ("arguments", "code", "advice"),
    [
        ("model.py params.csv", 2, "FILE.py:NAME"),
        ("modle.py:fit params.csv", 2, "Did you mean 'model.py'?"),
        ("modle:fit params.csv", 2, "There is no module 'modle'"),
        ("model.py:fitt params.csv", 2, "Did you mean 'fit'?"),
        ("model.py:fit parms.csv", 2, "does not exist"),
        ("model.py:fit other.csv", 2, "Did you mean 'method'?"),
        ("model.py:fit params.csv --const scale", 2, "KEY=VALUE"),
        ("broken.py:fit params.csv", 1, "broken.py:2: name 'undefined' is not defined"),
        ("exits.py:fit params.csv", 1, '__name__ == "__main__"'),
    ],
)
def test_a_mistake_leaves_no_registry(batchreg, inputs, arguments, code, advice):
    Path("other.csv").write_text("n,methd\n1,ols\n")
    Path("broken.py").write_text("x = 1\nundefined\n")
    Path("exits.py").write_text("raise SystemExit(0)\n")
    assert advice in batchreg.refusal("map", "runs", *arguments.split(), code=code)
    assert not os.path.exists("runs")
