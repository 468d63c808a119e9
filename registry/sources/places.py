"""Which paths can be sources, and the names under which they are recorded."""

import fnmatch
import os
import re
import sys
import tempfile
from collections.abc import Iterable

_SYSTEM = (
    *("/bin", "/dev", "/etc", "/lib", "/lib32", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr", "/nix/store"),
    *("/var/cache", "/var/lib", "/var/log", "/var/run", "/var/spool", "/System", "/Library", "/opt/homebrew"),
)
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "MPLCONFIGDIR", "NUMBA_CACHE_DIR", "SCIKIT_LEARN_DATA", "HF_HOME", "TORCH_HOME")
_ANYWHERE = re.compile(
    rb"/(?:__pycache__|\.cache|\.git|\.batchreg|site-packages|dist-packages|scikit_learn_data)(?:/|$)"
    rb"|/\.env(?:\.[^/]*)?$|/joblib/.*\.(?:pkl|json|py)"
)


class Ignored:
    """What `map(ignore=)` takes out."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = frozenset(patterns)
        paths = [os.path.normpath(os.path.expanduser(each)) for each in self._patterns if not each.startswith("$")]
        globs = [fnmatch.translate(form) for path in paths for form in (path, f"{path}/*")]
        self._paths = re.compile(os.fsencode("|".join(globs))) if globs else None

    def has_path(self, path: bytes, folder: bytes) -> bool:
        return bool(self._paths and (self._paths.match(path) or self._paths.match(os.path.join(folder, path))))

    def has_variable(self, name: str) -> bool:
        return any(each[0] == "$" and fnmatch.fnmatchcase(name, each[1:]) for each in self._patterns)

    def has_label(self, label: str) -> bool:
        """Of a version: a kind such as "global" or "library", and a name."""
        if not self._patterns:
            return False
        kind, _, name = label.partition(" (")[0].partition(" ")
        if kind == "variable":
            return self.has_variable(name)
        if kind == "library":
            from registry.sources.libraries import distributions, normalised

            return name in self._patterns or not distributions(name).keys().isdisjoint(map(normalised, self._patterns))
        return kind != "function" and not self._patterns.isdisjoint([name, name.rpartition(".")[2]])


class Places:
    def __init__(self, project: str, registry: str | None, ignored: Ignored) -> None:
        self.project = os.fsencode(os.path.realpath(project))
        self._inside, self._ignored = os.path.join(self.project, b""), ignored
        pythons = (sys.prefix, sys.base_prefix, os.path.dirname(os.path.dirname(__file__)))
        caches = filter(None, map(os.environ.get, _CACHE_VARIABLES))
        folders = {*_SYSTEM, *pythons, *caches, tempfile.gettempdir(), *([registry] if registry else [])}
        starts = {os.path.join(form(each), "") for each in folders for form in (os.path.abspath, os.path.realpath)}
        starts.add(os.path.expanduser("~/."))  # settings and credentials
        self._barred = tuple(map(os.fsencode, starts))
        # A project counts wherever it lies, as in the temporary folder or in /usr/src.
        self._barred_inside = tuple(start for start in self._barred if not self._inside.startswith(start))

    def name_of(self, path: bytes) -> bytes | None:
        """For an absolute path. None if it is no source."""
        is_inside = path.startswith(self._inside)
        name = path[len(self._inside) :] if is_inside else path
        if path.startswith(self._barred_inside if is_inside else self._barred) or _ANYWHERE.search(b"/" + name):
            return None
        return None if self._ignored.has_path(name, self.project) else name
