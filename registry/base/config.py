"""A site's settings, from batchreg.toml."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from registry.base.errors import RegistryError, suggest, warn
from registry.base.process import is_our_user
from registry.base.resources import parse_resources
from registry.base.units import to_bytes, to_count, to_flag, to_seconds

KEYS = (
    "backend",
    "max_workers",
    "lost_after",
    "launch_limit",
    "logs",
    "unattended",
    "ignore",
    "duckdb",
    "resources",
    "backends",
)
DUCKDB_KEYS = ("threads", "memory")


@dataclass(frozen=True)
class Config:
    path: Path | None = None
    backend: str = "local"
    max_workers: int | None = None
    lost_after: float = 90.0
    launch_limit: int = 3
    logs: bool = True
    unattended: bool | None = None  # None: only where a stage has to wait
    ignore: tuple[str, ...] = ()
    duckdb: dict[str, int] = field(default_factory=dict)
    resources: dict[str, Any] = field(default_factory=dict)  # as written, so that a submit's own can go on top
    backends: dict[str, dict[str, Any]] = field(default_factory=dict)


def load_config() -> Config:
    path = _find()
    settings = _read(path) if path else {}
    if backend := os.environ.get("BATCHREG_BACKEND"):
        settings["backend"] = backend
    return Config(path, **settings)


def _find() -> Path | None:
    try:
        folders = [Path.cwd(), *Path.cwd().parents]
    except FileNotFoundError:
        folders = []
    own = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    for folder in [*folders, own / "batchreg", own]:
        path = folder / "batchreg.toml"
        try:
            owners = {path.lstat().st_uid, path.stat().st_uid}
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
        if all(is_our_user(owner, str(folder)) for owner in owners):
            return path
        warn(f"Skipped {path}: another user owns it, and it could hold shell lines. Make your own copy to use it.")
    return None


def _read(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        return {key: _check(key, value) for key, value in tomllib.loads(path.read_text("utf-8-sig")).items()}
    except (OSError, TypeError, ValueError) as error:
        raise RegistryError(f"The settings in {path} can't be used: {error}") from None


def _check(key: str, value: Any) -> Any:
    if key not in KEYS:
        raise ValueError(f"there is no key {key!r}. {suggest(key, KEYS)}")
    if key in ("max_workers", "launch_limit"):
        return to_count(value, key)
    if key == "lost_after":
        return to_seconds(value, key)
    if key in ("logs", "unattended"):
        return to_flag(value, key)
    if key == "ignore":
        if not isinstance(value, list) or not all(isinstance(each, str) and each for each in value):
            raise TypeError(f'ignore must be a list of names, such as ["numpy", "$USER", "logs/*"], not {value!r}')
        return tuple(value)
    if key == "backend":
        if not isinstance(value, str):
            raise TypeError(f"backend must be a name, not {value!r}")
        return value
    if not isinstance(value, dict):
        raise TypeError(f"{key} must be a table, [{key}], not {value!r}")
    return _check_table(key, value)


def _check_table(key: str, value: Any) -> Any:
    if key == "resources":
        parse_resources(value)
    elif key == "backends" and not all(isinstance(options, dict) for options in value.values()):
        raise TypeError("each backend's settings go in a table of its own, such as [backends.slurm]")
    elif key == "duckdb":
        for name in value.keys() - DUCKDB_KEYS:
            raise ValueError(f"[duckdb] has no key {name!r}. {suggest(name, DUCKDB_KEYS)}")
        return {name: (to_count if name == "threads" else to_bytes)(given, name) for name, given in value.items()}
    return value
