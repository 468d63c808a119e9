"""The public interface, pinned. A release may add lines to interface.txt, and may never change or drop one."""

import inspect
import re
from importlib.metadata import entry_points
from pathlib import Path

import click

import registry
from registry.base import config
from registry.base.resources import KEYS as RESOURCES
from registry.cli import main as batchreg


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
    context = click.Context(batchreg)
    for name in sorted(batchreg.list_commands(context)):
        for parameter in batchreg.get_command(context, name).params:
            yield f"batchreg {name} {' '.join(parameter.opts + parameter.secondary_opts)}"
    yield from (f"config {key}" for key in (*config.KEYS, *(f"duckdb.{key}" for key in config.DUCKDB_KEYS)))
    yield from (f"resource {key}" for key in RESOURCES)

    reg.map(lambda x: sorted(name for name in dir(registry.current_job()) if name[0] != "_"), [0], name="f").submit()
    yield from (f"current_job().{name}" for name in reg.result(0))
    yield from attributes("Status", reg.status())
    yield from attributes("sync()", reg.sync())
    yield from (f"errors() {column}" for column in reg.errors().columns)
    for table in ("results", "jobs"):
        yield from (f"{table} {row[0]} {row[1]}" for row in reg.connect().sql(f"DESCRIBE {table}").fetchall())


def test_the_public_interface_is_the_pinned_one(reg):
    assert list(surface(reg)) == Path(__file__).with_name("interface.txt").read_text().splitlines()
