"""The public interface, pinned. A release may add names and optional parameters, and never change or drop one."""

import ast
import inspect
import re
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path

import click
import pytest
from support import configure

import registry

SETTINGS = {
    f"{label} {key}": f"{table}{key} = {value}"
    for label, table, samples in [
        ("config", "", {"backend": "'local'", "max_workers": 1, "lost_after": 9, "launch_limit": 1, "logs": "true"}),
        ("config", "", {"duckdb": "{}", "resources": "{}", "backends": "{}"}),
        ("config", "", {"duckdb.threads": 1, "duckdb.memory": "'1GB'", "unattended": "true"}),
        ("config", "", {"ignore": "['a']"}),
        ("resource", "resources.", {"walltime": "'1h'", "memory": "'1GB'", "cpus": 1, "gpus": 1, "processes": 1}),
        ("resource", "resources.", {"nodes": 1}),
        ("resource", "resources.", dict.fromkeys(["queue", "account", "setup", "extra"], "'a'")),
    ]
    for key, value in samples.items()
}


def signature(name, function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return name + re.sub(r"\(self(, )?", "(", str(inspect.Signature(parameters)))


def members(name, kind):
    for member, value in inspect.getmembers(kind):
        if inspect.isfunction(value) and (
            not member.startswith("_") or member in ("__len__", "__getitem__", "__contains__", "__arrow_c_stream__")
        ):
            yield signature(f"{name}.{member}", value)
        elif isinstance(value, property) and not member.startswith("_"):
            yield f"{name}.{member}"


def attributes(name, value):
    return [f"{name}.{each}" for each in sorted(vars(value)) if not each.startswith("_")]


def surface(reg):
    for name in registry.__all__:
        value = getattr(registry, name)
        if inspect.isfunction(value) or name in ("Registry", "WorkerState"):
            yield signature(name, value)
        else:
            yield name + (f" < {value.__mro__[1].__name__}" if name.endswith("Error") else "")
        if inspect.isclass(value) and not name.endswith("Error"):
            yield from members(name, value)
    for entry in sorted(entry_points(group="registry.backends"), key=lambda entry: entry.name):
        yield signature(f"backend {entry.name}: registry_backends.{entry.attr}", entry.load().__init__)
    batchreg = entry_points(group="console_scripts")["batchreg"].load()
    context = click.Context(batchreg)
    for name in sorted(batchreg.list_commands(context)):
        for parameter in batchreg.get_command(context, name).params:
            yield f"batchreg {name} {' '.join(parameter.opts + parameter.secondary_opts)}"
    for name, line in SETTINGS.items():
        configure(line)
        with suppress(registry.RegistryError):  # an unknown key is refused
            reg.connect()
            yield name
    configure("")

    reg.map(lambda x: sorted(name for name in dir(registry.current_job()) if name[0] != "_"), [0], name="f").submit()
    yield from (f"current_job().{name}" for name in reg.result(0))
    yield from attributes("Status", reg.status())
    yield from attributes("sync()", reg.sync())
    yield from (f"errors() {column}" for column in reg.errors().columns)
    for table in ("results", "jobs"):
        yield from (f"{table} {row[0]} {row[1]}" for row in reg.connect().sql(f"DESCRIBE {table}").fetchall())


def parameters_of(line):
    """The head of a pinned signature, what may be passed by position, and what only by keyword."""
    head, _, text = line.partition("(")
    arguments = ast.parse(f"def f({text}: pass").body[0].args
    positional = [each.arg for each in arguments.posonlyargs + arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + [ast.unparse(d) for d in arguments.defaults]
    keywords = {
        each.arg: default and ast.unparse(default)
        for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    }
    stars = {star: "any" for star, there in (("*", arguments.vararg), ("**", arguments.kwarg)) if there}
    return head, list(zip(positional, defaults, strict=True)), keywords | stars


def keeps(now, pinned):
    """Whether all that could be written against `pinned` means the same against `now`."""
    if now == pinned or not (now.endswith(")") and pinned.endswith(")")):
        return now == pinned
    (head, positional, keywords), (old_head, old_positional, old_keywords) = parameters_of(now), parameters_of(pinned)
    added = [*positional[len(old_positional) :], *(keywords.items() - old_keywords.items())]
    return (
        head == old_head
        and positional[: len(old_positional)] == old_positional
        and old_keywords.items() <= keywords.items()
        and all(default is not None for _, default in added)
    )


@pytest.mark.parametrize("release", ["interface.txt", "interface-2.txt", "interface-3.txt"])
def test_the_public_interface_keeps_all_that_was_pinned(reg, release):
    now = list(surface(reg))
    pinned = Path(__file__).with_name(release).read_text().splitlines()
    assert [line for line in pinned if not any(keeps(each, line) for each in now)] == []
    # A query that takes every column must find the same ones, in the same order. `jobs` has gained a last one.
    columns = ("results ", "jobs ", "errors() ")
    shown = [line for line in now if line.startswith(columns) and (line in pinned or "job_outdated" not in line)]
    assert shown == [line for line in pinned if line.startswith(columns)]


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        ("f(a, b=1, *, c=2, d=3)", True),
        ("f(a, b=1, e=0, *, c=2)", True),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, e=0, b=1, *, c=2)", False),
        ("f(a, b=2, *, c=2)", False),
        ("f(a, b=1)", False),
        ("g(a, b=1, *, c=2)", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(now, is_kept):
    assert keeps(now, "f(a, b=1, *, c=2)") == is_kept
