"""What holds for every command."""

import os
import shlex
import subprocess
from pathlib import Path

import click
import pytest
from support import ROOT, run_python

import registry
from registry.cli import main

COMMANDS = "run map submit work wait status cancel reset remove rename query export info errors log report"
COMMANDS = [*COMMANDS.split(), "sync", "clean", "verify", "copy", "merge", "doctor"]


def test_help_lists_the_commands_and_python_m_is_the_same_program(batchreg):
    listed = batchreg("--help").stdout.partition("Commands:\n")[2]
    assert [line.split()[0] for line in listed.splitlines()] == COMMANDS
    assert "..." not in listed
    assert run_python("-m", "registry", "--version").stdout == f"batchreg {registry.__version__}\n"


def check_call(line):
    words = shlex.split(line.partition("&&")[0].partition("|")[0], comments=True)
    main.commands[words[1]].make_context(words[1], words[2:])
    return words[1]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_an_example_that_parses(name, inputs):
    command = main.commands[name]
    examples = command.get_help(click.Context(command)).partition("Example:\n")[2].partition("\n\n")[0]
    assert {check_call(line) for line in examples.splitlines()} == {name}


def test_the_documented_examples_parse_and_every_command_is_documented(inputs):
    text = (ROOT / "docs/commands.md").read_text()
    assert [check_call(line) for line in text.splitlines() if line.startswith("batchreg ")]
    assert [name for name in COMMANDS if f"| `{name} " not in text] == []


def test_status_and_help_import_nothing_heavy(batchreg, inputs):
    batchreg("map", "runs", "model.py:fit", "params.csv")
    for arguments in (["--help"], ["status", "runs"]):
        imports = batchreg(*arguments, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}).stderr
        imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
        assert "click" in imported
        assert not imported & {"pyarrow", "duckdb", "fsspec", "joblib", "numpy", "tqdm"}


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in ("run", "map", "doctor")])
def test_a_mistyped_path_creates_nothing(batchreg, name):
    needed = {"export": "out.csv", "report": "out.html", "copy": "other", "merge": "other", "rename": "old new"}
    more = needed.get(name, "").split()
    assert "There is no registry at" in batchreg.refusal(name, "stuyd", *more, code=1)
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("staus study", "Did you mean 'status'?"),
        ("submit study --chunk 3", "--chunks"),
        ("submit study --backend slrum", "Did you mean 'slurm'?"),
        ("submit study --memory 4", "such as '500MB'"),
        ("status study --map fti", "Did you mean 'fit'?"),
        ("status study --where methd=1", "Did you mean 'method'?"),
        ("query study avg(reslt) --partial", "Did you mean 'result'?"),
        ("query study avg(", "can't be read"),
        ("export study out.cvs", "Did you mean '.csv'?"),
        ("report study nowhere/out.html", "there is no folder"),
        ("wait study --timeout soon", "is no duration"),
        ("log study 99", "There is no job 99"),
        ("log study --search (", "regular expression"),
        ("log study --worker 0.1", "Did you mean '0.0'?"),
    ],
)
def test_a_wrong_call_exits_with_2_and_says_what_was_meant(batchreg, study, arguments, advice):
    assert advice in batchreg.refusal(*arguments.split())


@pytest.mark.parametrize("arguments", [["status", "study"], ["query", "study", "FROM range(100000)", "--json"]])
def test_a_closed_pipe_is_quiet(batchreg, study, arguments):
    reading, writing = os.pipe()
    os.close(reading)
    done = batchreg(*arguments, code=141, capture_output=False, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert done.stderr == ""


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_that_cannot_be_written_is_an_error(batchreg, study):
    with open("/dev/full", "w") as full:
        done = batchreg("status", "study", code=1, capture_output=False, stdout=full, stderr=subprocess.PIPE)
    assert done.stderr == "Error: [Errno 28] No space left on device\n"
