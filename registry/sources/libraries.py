"""The versions of installed libraries. `importlib.metadata` would read every package's list of files to tell."""

import functools
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from registry.base.errors import RegistryError

LABEL = "library "

_METADATA = re.compile(r"([^-]+)-([^-]+)(?:-.*)?\.(?:dist|egg)-info")


def labels_of(modules: Iterable[str]) -> dict[str, str]:
    """For those of these top-level modules that a distribution has installed."""
    found = {name: version_of(name) for name in modules if name not in sys.stdlib_module_names}
    return {LABEL + name: version for name, version in sorted(found.items()) if version}


def version_of(module: str) -> str:
    """Empty if no distribution has installed it."""
    return ", ".join(distributions(module).values())


def check_versions(sources: Mapping[str, str] | None, is_ignored: Callable[[str], bool], who: str) -> None:
    """Raises if this process would use another version of a library than the jobs were mapped with."""
    for label, mapped in (sources or {}).items():
        name = label.removeprefix(LABEL)
        here = version_of(name) if name != label else ""
        if here and here != mapped and not is_ignored(label):
            raise RegistryError(
                f"The jobs were mapped with {name} {mapped}, and {who} has {here}. Install the same version in both "
                f"places, and run the `map` again in a new process. If it does not matter to the results, map with "
                f'ignore=["{name}"].'
            )


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


@functools.cache  # a process goes on with the library that it has imported, whatever is installed later
def distributions(module: str) -> dict[str, str]:
    """The version of each that supplies a top-level module, by its name."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return {}
    if spec is None:
        return {}
    places = list(spec.submodule_search_locations or filter(None, [spec.origin]))
    installed = [each for place in places for each in _installed(os.path.dirname(place))]
    named = [each for each in installed if each[0] == normalised(module)]
    return {name: version for name, version, _ in named or (each for each in installed if _supplies(each[2], module))}


def _installed(folder: str) -> list[tuple[str, str, str]]:
    """The name, version and folder of metadata of each distribution."""
    try:
        found = filter(None, map(_METADATA.fullmatch, sorted(os.listdir(folder))))
    except OSError:
        return []
    return [(normalised(each[1]), each[2], os.path.join(folder, each[0])) for each in found]


def _supplies(metadata: str, module: str) -> bool:
    name = module.encode()
    for listing in ("top_level.txt", "RECORD"):
        with suppress(OSError), open(os.path.join(metadata, listing), "rb") as file:
            text = b"\n%s\n" % file.read()
            return any(b"\n" + name + end in text for end in (b"\n", b"/", b"."))
    return False
