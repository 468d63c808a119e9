"""Programs as jobs."""

import enum
import inspect
import json
import os
import pickle
from decimal import Decimal
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, counts, run_python, until

from registry import ChangedError, Registry, RegistryError, command, grid

AWKWARD = [
    *("two  words", 'it\'s "so"', "$(touch hacked) `touch hacked` $HOME", "-n", "--", "", "*", "a\nb\r\n", "\\"),
    *("; touch hacked #", "{x} {}", "naïve", os.fsdecode(b"caf\xe9 \xff")),
]


def program(name, text):
    Path(name).write_text(f"#!/bin/sh\n{text}\n")
    Path(name).chmod(0o755)


def failures(reg):
    return reg.reduce("SELECT job_error FROM jobs ORDER BY job_id", partial=True)["job_error"]


def test_a_value_stays_one_word_through_a_registry(reg):
    plain = reg.map(command("printf [%s] {} x{}y"), AWKWARD)
    piped = reg.map(command("printf [%s] {} x{}y | cat", shell=True), AWKWARD, name="piped")
    reg.submit(workers=1)
    assert list(plain.results()) == list(piped.results()) == [f"[{value}][x{value}y]" for value in AWKWARD]
    assert "printf" in reg
    assert not Path("hacked").exists()


@settings(max_examples=40)
@given(st.binary(max_size=12).filter(lambda data: b"\0" not in data) | st.text("'\"$`\\ ({\n)}*-!#;", max_size=8))
def test_any_bytes_reach_the_program_unchanged(value):
    for template, shell in [("printf %s. {}", False), ("printf %s. {}", True)]:
        assert os.fsencode(command(template, shell=shell)(value)) == os.fsencode(value) + b"."


def test_each_kind_of_value_has_its_word():
    show, level = command("printf %s {}"), enum.Enum("Level", {"LOW": "low"})
    values = [3, 1e-06, np.float64(0.1), np.bool_(True), Decimal("1.10"), Path("a b"), level.LOW, None, {"k": [1, "é"]}]
    assert list(map(show, values)) == ["3", "1e-06", "0.1", "True", "1.10", "a b", "low", "", '{"k": [1, "é"]}']
    assert json.loads(show(np.arange(2000))) == list(range(2000))
    assert command("echo {{{n:03d}}} '{lambda} {n}'")(7, **{"lambda": 0.5}) == "{007} 0.5 7"
    with pytest.raises(TypeError, match="is a object"):
        show(object())
    with pytest.raises(ValueError, match="NUL"):
        show("a\0")
    with pytest.raises(TypeError, match="one value for each"):
        show(1, 2)


@pytest.mark.parametrize(
    ("template", "printed"),
    [
        ("echo $(printf %s {x}) '#' \"'\"{x}\\'", "a b # 'a  b'"),
        ('v={x}; echo "got $v"', "got a  b"),
        ("f() {{ echo {x}; }}; set -- other; shift; f wrong", "a  b"),
        ("cat <<'END' && echo {x} # it's\n\"\nEND\necho {x}", '"\na  b\na  b'),
        ("cat <<<{x}; echo $((1 << 2)) ${{#HOME}} >/dev/null {x}", "a  b"),
        ("for word in {x}; do [[ {x} == $word ]] && echo same; done", "same"),
        ("echo" + " {x}" * 11 + " | wc -w", "22"),
    ],
)
def test_placeholders_work_wherever_the_shell_takes_a_word(template, printed):
    assert command(template, shell=True)("a  b") == printed


@pytest.mark.parametrize(
    ("template", "place"),
    [
        ("echo '{x}'", "quotes"),
        ('echo "a \\" {x}"', "quotes"),
        ('echo "$(echo "{x}")"', "quotes"),
        ("echo $'\\' {x}'", "quotes"),
        ("echo `echo {x}`", "backticks"),
        ("echo $(( (1) + {x} ))", "arithmetic"),
        ("echo $(( ((1+2)) + ({x}) ))", "arithmetic"),
        ("(( {x} ))", "arithmetic"),
        ("echo $[{x}]", "arithmetic"),
        ("[[ {x} -gt 1 ]]", "arithmetic"),
        ("[[ 1 -eq {x} ]]", "arithmetic"),
        ("let y={x}", "arithmetic"),
        ("a[{x}]=1", "arithmetic"),
        ("echo $(( {x:3d} ))", r"\{n:d\}"),
        ("(( {x:d} )); let y={x}", r"\{n:d\}"),
        ("echo ${{HOME:{x}}}", r"\$\{"),
        ("echo ${HOME}", r"after a \$"),
        ("echo \\{x}", "backslash"),
        ("cat <<END\n{x}\nEND", "here-document"),
        ("cat <<A <<-'B'\nB\nA\n\t{x}\n\tB", "here-document"),
        ("cat <<{x}", "here-document"),
    ],
)
def test_a_placeholder_is_refused_where_the_shell_would_read_its_value(template, place):
    with pytest.raises(ValueError, match=place):
        command(template, shell=True)


def test_arithmetic_takes_digits_and_runs_no_value(tmp_path):
    sums = 'a=(p q r); echo "$(( {n:d} + 1 ))" $(( 1-{m:d} )) ${{a[{n:d}]}}'
    sums += "; let y={n:d}*2; [[ {n:d} -lt y ]] && echo $y"
    assert command(sums, shell=True)(2, -3) == "3 4 r\n4"
    value = f"a[$(touch {tmp_path}/ran)]"
    for other in (value, [value], None, 1.5):
        with pytest.raises(TypeError, match="whole number"):
            command("echo $(( {n:d} + 1 ))", shell=True)(other)
    for use in ("echo $(( v + 1 ))", "[[ $v -eq 1 ]]; echo 2", "declare -i w=$v; echo 2", "s=12; echo ${{s:v}}"):
        through_variable = command("v={n}; " + use, shell=True)
        assert through_variable("1") == "2"
        with pytest.raises(ValueError, match="as code"):
            through_variable(value)
    assert command('v={n}; echo "$v"', shell=True)(value) == value
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("template", "options", "error", "words"),
    [
        ("no-such-tool {}", {}, RegistryError, "not on the PATH"),
        ("LANG=C no-such-tool {} | sort", {"shell": True}, RegistryError, "'no-such-tool'.*not on the PATH"),
        ("./gone {}", {}, RegistryError, "no such file"),
        ("./plain {}", {}, RegistryError, "chmod"),
        ("plain {}", {}, RegistryError, r"write \./plain"),
        ("awk '{print $1}' {}", {}, ValueError, "write {{"),
        ("echo {", {}, ValueError, "write {{"),
        ("echo {0}", {}, ValueError, "no placeholder"),
        ("echo {job_name}", {}, ValueError, "job_dir"),
        ("echo 'open", {}, ValueError, "closing quotation"),
        ("echo {} |", {"shell": True}, ValueError, "shell can't read"),
        (" ", {}, ValueError, "empty"),
        ("echo", {"parse": "csv"}, ValueError, "'json'"),
        (["echo"], {}, TypeError, "one line of text"),
    ],
)
def test_a_wrong_command_is_one_error_at_the_start(template, options, error, words):
    Path("plain").touch()
    with pytest.raises(error, match=words):
        command(template, **options)


def test_a_redirection_without_a_shell_is_warned_of(recwarn):
    assert command("echo '>' {}")("a") == "> a"
    assert not recwarn
    with pytest.warns(UserWarning, match="shell=True"):
        command("echo {} > out")


def test_placeholders_are_checked_against_the_arguments_at_map(reg):
    assert list(inspect.signature(command("echo {b} {job_id} {a} {} {b}")).parameters)[:3] == ["input", "b", "a"]
    with pytest.raises(TypeError, match="missing: 'rate'"):
        reg.map(command("echo {n} {rate}"), grid(n=[1], rat=[2]))


def test_json_gives_columns_and_a_job_knows_its_id_folder_and_seed(reg):
    program(
        "sim",
        """echo "$3" >"$2/seed"; echo "{\\"id\\": $1, \\"seed\\": $3, \\"size\\": $4, \\"in\\": \\"$(cat)\\"}" """,
    )
    simulate = command("./sim {job_id} {job_dir} {job_seed} {n}{unit}", parse="json")
    answers = []
    for registry in (reg, Registry("again")):
        jobs = registry.map(simulate, grid(n=[1, 2], rep=range(2)), const={"unit": "00"}, seed=1).submit(workers=1)
        answers.append(jobs.reduce('SELECT job_id, id, seed, size, "in" FROM results ORDER BY job_id').to_pylist())
    assert answers[0] == answers[1]
    assert [(row["id"], row["size"], row["in"]) for row in answers[0]] == [
        (i, 100 + i // 2 * 100, "") for i in range(4)
    ]
    seeds = {row["seed"] for row in answers[0]}
    assert len(seeds) == 4 and max(seeds) < 2**31
    assert {int(path.read_text()) for path in Path("again").rglob("seed")} == seeds


def test_each_failure_costs_one_job_and_says_why(reg):
    scripts = [
        "echo note >&2; echo 1; echo",
        "seq 5000 >&2; echo no such gene >&2; exit 3",
        "kill -SEGV $$",
        "echo not json",
        "yes",
        "echo begun >&2; setsid sleep 200 & echo $! >pids; sleep 200 & echo $! >>pids; wait",
        "echo 2",
    ]
    jobs = reg.map(command("sh -c {}", parse="json"), scripts).submit(workers=1, call_timeout=4)
    assert counts(jobs.wait()) == {"done": 2, "failed": 5}
    errors = failures(reg)
    assert errors[1].startswith("ChildProcessError: sh exited with code 3") and errors[1].endswith("5000\nno such gene")
    assert "killed by SIGSEGV" in errors[2]
    assert "printed no JSON" in errors[3] and "'not json'" in errors[3]
    assert "more than 64" in errors[4]
    assert "call_timeout" in errors[5]
    causes = {"sh (exit code 3)", "sh (SIGSEGV)", "sh (no JSON)", "sh (too much output)"}
    assert set(reg.errors()["place"]) >= causes
    assert [reg.log(job).strip() for job in (0, 6)] == ["note", ""]
    assert "begun" in reg.log(5)
    until(lambda: not any(psutil.pid_exists(int(pid)) for pid in Path("pids").read_text().split()))


def test_a_changed_template_or_program_is_changed_code(reg):
    program("tool", "echo old $1")
    tool = command("./tool {}")
    assert list(reg.map(tool, [1]).submit().results()) == ["old 1"]
    os.utime("tool")
    assert counts(Registry("reg").map(command("./tool {}"), [1]).status()) == {"done": 1}
    with pytest.raises(ChangedError):
        Registry("reg").map(command("./tool {} --fast"), [1])

    program("tool", "echo new $1")
    with pytest.raises(ChangedError):
        Registry("reg").map(tool, [1])
    assert list(Registry("reg").map(tool, [1], on_change="rerun").submit().results()) == ["new 1"]


@pytest.mark.parametrize(
    ("template", "shell"),
    [
        *((each, False) for each in ("./tool", "sh -e tool", "bash -o errexit tool", "timeout 60 env A=/b ./tool")),
        ("true | ./tool >&1", True),
        ("env sh tool", True),
    ],
)
def test_a_program_edited_after_the_map_is_never_run_in_its_place(template, shell):
    program("tool", "echo old")
    stored = pickle.dumps(command(template, shell=shell))
    running = pickle.loads(stored)
    assert running() == "old"
    program("tool", "echo newer")
    for use in (running, lambda: pickle.loads(stored)):
        with pytest.raises(RegistryError, match="has changed or gone since it was mapped"):
            use()


def test_a_file_that_a_program_reads_is_no_code():
    Path("data").write_text("old")
    programs = [command(each) for each in ("env cat ./data", "sh -c 'cat $0' data", "sh {} data")]
    before = list(map(pickle.dumps, programs))
    Path("data").write_text("newer")
    assert list(map(pickle.dumps, programs)) == before


def test_a_cell_of_a_parameter_file_reaches_the_program_as_it_is_written(reg):
    cells = ["3.10", "3.1", "true", "NA", "", "2E5", "+7", "007", "01/02/2024", "0,5", "nan", "-0", "9" * 400, "\u0663"]
    Path("p.csv").write_text("n;cell\n" + "".join(f"{n};{cell}\n" for n, cell in enumerate(cells)))
    jobs = reg.map(command("printf %s:%s {n:02d} {cell}"), grid("p.csv", rep=[0])).submit(workers=1)
    assert list(jobs.results()) == [f"{n:02d}:{cell}" for n, cell in enumerate(cells)]
    assert jobs.reduce("sum(n)").item() == sum(range(len(cells)))


def test_a_program_that_the_worker_lacks_is_one_error_and_no_failed_jobs(reg, monkeypatch):
    program("tool", "echo $1")
    monkeypatch.setenv("PATH", f"{os.getcwd()}:{os.environ['PATH']}")
    Path("batchreg.toml").write_text("launch_limit = 1")
    jobs = reg.map(command("tool {}"), range(1000))
    status = jobs.submit(workers=1, resources={"setup": "PATH=/usr/bin:/bin"}).wait()
    assert counts(status) == {"lost": 1000}
    assert "The program 'tool' can't be run" in str(status)


def test_the_manuals_example_prints_what_it_says():
    page = (ROOT / "docs/programs.md").read_text()
    code, printed = (page.split(f"```{kind}\n")[1].partition("```")[0] for kind in ("python", "text"))
    assert run_python("-c", code).stdout.split() == printed.split()


@pytest.mark.parametrize(
    "template",
    [
        "cat {} | wc -l",
        "cat {} | sort >out && echo out",
        "cat {} | sort >out; echo out",
        "n=$(cat {} | wc -l); echo $n",
        "(cat {} | sort) >out",
        "count() {{ cat $1 | wc -l; }}; count {}; echo done",
        "trap 'rm -f out' EXIT; cat {} | sort >out; wc -l out",
        "set -eu; for name in {}; do cat $name | wc -l; done",
        "echo {} | sh -c 'kill -9 $$' | cat",
        "echo {} | sh -c 'exit 2' | cat",
    ],
)
def test_a_failure_inside_a_pipe_is_a_failure(template):
    with pytest.raises(ChildProcessError, match="in a pipe exited with code"):
        command(template, shell=True)("missing")


@pytest.mark.parametrize(
    ("template", "printed"),
    [
        ("yes {} | head -1", "a"),
        ("echo {} | grep b | wc -l", "0"),
        ("(cat {} || true) | wc -l", "0"),
        ("set +o pipefail; cat {} | wc -l", "0"),
        ("if yes {} | grep -q a; then echo found; fi", "found"),
        ("echo {} | grep b || echo $? none", "1 none"),
        ("echo {} | cat; mkdir -p made; echo $_", "a\nmade"),
        ("exec 2>&1; set -x; true {} | (:) 2>/dev/null", "+ true a"),
        ("trap 'echo last' EXIT; (trap 'echo inner' EXIT; echo {} | cat)", "a\ninner\nlast"),
    ],
)
def test_pipes_that_work_give_what_bash_gives(template, printed):
    assert command(template, shell=True)("a").lstrip() == printed


def test_a_job_whose_pipe_failed_names_the_cause(reg):
    Path("there").write_text("one\n")
    jobs = reg.map(command("cat {} | wc -l", shell=True, parse="json"), ["there", "missing"]).submit(workers=1)
    assert "in a pipe exited with code 1: cat: missing: No such file" in str(jobs.wait())
    assert jobs.reduce("result", partial=True)["result"] == [1]


def test_status_shows_the_end_of_a_failed_programs_stderr(tmp_path):
    noisy = command("seq {} >&2; printf 'Error: no such gene\\nExecution halted\\n' >&2; exit 3", shell=True)
    status = Registry(tmp_path / "noisy").map(noisy, [1000]).submit(workers=1).wait()
    line = str(status).splitlines()[-1]
    assert "exited with code 3: …" in line and line.endswith("999 1000 Error: no such gene Execution halted")
