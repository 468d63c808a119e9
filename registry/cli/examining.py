"""Checks a site by using it: one real job, in a registry that is deleted afterwards."""

import json
import os
import platform
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from registry.base import process
from registry.base.config import Config, load_config
from registry.base.errors import RegistryError
from registry.base.units import show_count, show_seconds
from registry.define.mapping import MapCall
from registry.dispatch import stopping
from registry.dispatch.submit import submitting
from registry.dispatch.submit.request import Request, make_request
from registry.reading.failures import causes
from registry.reading.results import stream_results
from registry.store.storage.files import Files, random_name
from registry.store.storage.locations import open_files
from registry.store.store import Store
from registry.supervise.driver import Driver

# Driver and worker exchange files and pickles through these. Whether the others matter depends on the user's code.
_MODULES = {"batch-registry": "registry", "cloudpickle": "cloudpickle", "joblib": "joblib", "pyarrow": "pyarrow"}
_ESSENTIAL = ("python", *_MODULES)


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool
    summary: str
    details: str = ""


def examine(location: str, options: Mapping[str, Any], timeout: float) -> Iterator[Finding]:
    """`options` are those of `submit`. It ends at the first check that the later ones depend on, if that fails."""
    place = open_files(location)
    if place.folder and not os.path.isdir(place.folder):
        raise ValueError(f"There is no folder {location}. Give the one where you will keep registries.")
    trial = f"{location.rstrip('/')}/batchreg-doctor-{random_name()}"
    check = "settings"  # the one that an error is put down to
    try:
        config = load_config()
        request = make_request(config, {**options, "unattended": False})
        yield _settings(config, options)
        check = "storage"
        store = Store(trial, create=True)  # which tests the exclusive create
        yield Finding(check, True, f"in {place.url}, only one writer can create a file")
        check = "script"
        driver = Driver(store)
        MapCall(describe_machine, [range(1)], None, None, (None, None), "error").commit(store, config)
        script = submitting.submit_script(store, driver.watch, config, None, request)
        yield Finding(check, True, "this is what is submitted" if script else "this backend has none", script or "")
        check = "job"
        began = time.monotonic()
        node = _run_job(driver, config, request, timeout)
        took = show_seconds(time.monotonic() - began)
        yield Finding(check, True, f"it ran on {node['host']}, and was back in {took}")
        yield _compare(json.loads(describe_machine(0)), node)
    except RegistryError as error:
        summary, _, details = str(error).partition("\n")
        yield Finding(check, False, summary, details)
    finally:
        if check != "settings":
            _delete(open_files(trial))


def describe_machine(_: int) -> str:
    """The job. It is also called here, for comparison."""
    from importlib import import_module
    from importlib.metadata import distributions

    # A worker imports these before it takes on the driver's path, so only the modules themselves can tell.
    versions = {name: import_module(module).__version__ for name, module in _MODULES.items()}
    versions["python"] = platform.python_version()
    for package in distributions():
        if name := (metadata := package.metadata)["Name"]:
            versions.setdefault(name.lower().replace("_", "-"), metadata["Version"])  # the first is the one imported
    return json.dumps({"host": process.host(), "executable": sys.executable, "versions": versions})


def _settings(config: Config, options: Mapping[str, Any]) -> Finding:
    settings = asdict(config) | {"backend": options.get("backend") or config.backend}
    settings["resources"] |= options.get("resources", {})
    path = settings.pop("path")
    source = f"from {path}" if path else "there is no batchreg.toml, so these are the defaults"
    if os.environ.get("BATCHREG_BACKEND") and not options.get("backend"):
        source += "; BATCHREG_BACKEND names the backend"
    lines = [f"{key} = {json.dumps(value, default=str)}" for key, value in settings.items() if value not in (None, {})]
    return Finding("settings", True, source, "\n".join(lines))


def _run_job(driver: Driver, config: Config, request: Request, timeout: float) -> dict[str, Any]:
    store = driver.store
    try:
        driver.submit(config, None, request)
        *_, observation = driver.follow(None, timeout)
    finally:
        with suppress(RegistryError):
            stopping.cancel(store, None)
    snapshot = observation.snapshot
    if not observation.is_over:
        late = f"it was not back after {show_seconds(timeout)}, and is cancelled. Try another queue or --timeout."
        raise RegistryError("\n".join([late, *observation.remarks]))
    if not snapshot.done:
        found = causes(store.files, snapshot, snapshot.jobs, 1)
        raise RegistryError(f"{found[0].error}\n{found[0].traceback}" if found else "it was cancelled")
    return dict(json.loads(next(stream_results(store.files, snapshot, snapshot.done, None, str))))


def _compare(driver: dict[str, Any], node: dict[str, Any]) -> Finding:
    here, there = driver["versions"], node["versions"]
    differing = sorted(name for name in here.keys() | there.keys() if here.get(name) != there.get(name))
    lines = [
        f"{name}: {there.get(name, 'missing')} on the node, {here.get(name, 'missing')} here"
        for name in dict.fromkeys([*_ESSENTIAL, *differing])
    ]
    if essential := [name for name in differing if name in _ESSENTIAL]:
        summary = f"the node has another {', '.join(essential)}. Check the setup lines, or install the same there."
    elif differing:
        summary = f"the node differs in {show_count(len(differing), 'package')}, which matters if your code uses them"
    else:
        summary = f"the node has the same Python ({node['executable']}) and {show_count(len(here) - 1, 'package')}"
    return Finding("versions", not essential, summary, "\n".join(lines))


def _delete(files: Files) -> None:
    if files.folder:
        return shutil.rmtree(files.folder, ignore_errors=True)
    with suppress(RegistryError):
        for entry in list(files.walk()):
            files.delete(entry.path)
