"""What a script has set in Python and in its libraries, so that a call sees what a plain loop would.

Nothing is imported for it. The driver reads only the libraries that it has loaded, and a worker sets a library's
values when something else imports it. Only values that differ from the library's defaults travel.
"""

import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from registry.base.errors import warn
from registry.freezing import import_hooks, pickles
from registry.freezing.settings import script_logging, script_warnings

Values = dict[Any, Any]


class _Library(NamedTuple):
    """Each function is given the library's module."""

    read: Callable[[Any], Values]
    defaults: Callable[[Any], Values]
    write: Callable[[Any, Values], None]
    # Leaves out what other libraries set as they are imported, which can differ between two runs of one script.
    scripts_own: Callable[[Values], Any] = lambda values: values


class ScriptSettings(NamedTuple):
    pickled: dict[str, bytes]  # by module
    digest: str


def capture() -> ScriptSettings:
    from registry.freezing.describe.fingerprint import Walk

    pickled, own = {}, {}
    for name, library, module in _loaded():
        try:
            defaults = library.defaults(module)
            values = {key: value for key, value in library.read(module).items() if _differs(value, defaults.get(key))}
            if values:
                pickled[name], own[name] = pickles.dumps(values), library.scripts_own(values)
        except Exception as error:
            warn(f"The script's settings of {name} can't be passed to jobs ({error}). Set them inside the function.")
    return ScriptSettings(pickled, Walk().digest({name: own[name] for name in own if own[name]}).hex()[:16])


def arithmetic() -> list[Any]:
    """The few settings that change the numbers themselves. It is quick enough to ask at each call."""
    values: list[Any] = []
    if import_hooks.is_loaded("decimal"):
        context = sys.modules["decimal"].getcontext()
        if (context.prec, context.rounding) != (28, "ROUND_HALF_EVEN"):
            values += context.prec, context.rounding
    if import_hooks.is_loaded("torch") and (dtype := str(sys.modules["torch"].get_default_dtype())) != "torch.float32":
        values.append(dtype)
    if import_hooks.is_loaded("jax") and sys.modules["jax"].config.jax_enable_x64:
        values.append("jax_enable_x64")
    if import_hooks.is_loaded("mpmath") and (bits := sys.modules["mpmath"].mp.prec) != _MPMATH_DEFAULTS["mp", "prec"]:
        values.append(f"mpmath {bits}")
    return values


def for_loading(pickled: dict[str, bytes]) -> dict[str, bytes]:
    """Those that must hold while code and values are loaded: JAX would narrow an array as it unpickles it."""
    return {name: data for name, data in pickled.items() if name in ("jax", "mpmath")}


def apply(pickled: dict[str, bytes]) -> None:
    for name, data in pickled.items():
        import_hooks.when_imported(name, functools.partial(_write, name, data))


@contextmanager
def applied_here(pickled: dict[str, bytes]) -> Iterator[None]:
    """For a call in the user's own process, which keeps its own logging and gets its other settings back."""
    before = [(library, module, library.read(module)) for name, library, module in _loaded() if name != "logging"]
    with import_hooks.for_a_while():
        try:
            for library, module, _ in before:
                _change(library, module, library.defaults(module))
            apply({name: data for name, data in pickled.items() if name != "logging"})
            yield
        finally:
            for library, module, values in before:
                _change(library, module, values)


def _loaded() -> list[tuple[str, _Library, Any]]:
    return [(name, library, sys.modules[name]) for name, library in _TABLE.items() if import_hooks.is_loaded(name)]


def _differs(value: Any, other: Any) -> bool:
    return value is not other and bool(value != other)


def _change(library: _Library, module: Any, wanted: Values) -> None:
    now = library.read(module)
    if values := {key: value for key, value in wanted.items() if key in now and _differs(value, now[key])}:
        library.write(module, values)


def _write(name: str, data: bytes) -> None:
    _TABLE[name].write(sys.modules[name], pickles.loads(data))


def _read_sys(sys: Any) -> Values:
    return {"setrecursionlimit": sys.getrecursionlimit(), "set_int_max_str_digits": sys.get_int_max_str_digits()}


def _call_setters(module: Any, values: Values) -> None:
    for setter, value in values.items():
        getattr(module, setter)(value)


def _decimal_values(context: Any) -> Values:
    values = {name: getattr(context, name) for name in ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")}
    return values | {"traps": dict(context.traps)}


def _decimal_defaults(decimal: Any) -> Values:
    traps = [decimal.InvalidOperation, decimal.DivisionByZero, decimal.Overflow]
    return _decimal_values(decimal.Context(28, decimal.ROUND_HALF_EVEN, -999_999, 999_999, 1, 0, [], traps))


def _write_decimal(decimal: Any, values: Values) -> None:
    for name, value in values.items():
        setattr(decimal.getcontext(), name, value)


_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_NUMPY_PRINTING = {
    **{"edgeitems": 3, "threshold": 1000, "floatmode": "maxprec", "precision": 8, "suppress": False, "linewidth": 75},
    **{"nanstr": "nan", "infstr": "inf", "sign": "-", "formatter": None, "legacy": False},
}


def _write_numpy(np: Any, values: Values) -> None:
    np.seterr(**{key: value for key, value in values.items() if key in _NUMPY_ERRORS})
    if "call" in values:
        np.seterrcall(values["call"])
    np.set_printoptions(**{key: value for key, value in values.items() if key not in (*_NUMPY_ERRORS, "call")})


def _read_pandas(pd: Any) -> Values:
    """Not by get_option, which warns of each option that is deprecated."""
    config = pd._config.config
    nested = config._global_config
    return {key: functools.reduce(dict.__getitem__, key.split("."), nested) for key in config._registered_options}


def _write_pandas(pd: Any, values: Values) -> None:
    with warnings.catch_warnings(action="ignore"):  # the script has had them
        for key, value in values.items():
            pd.set_option(key, value)


def _matplotlib_values(parameters: dict[str, Any]) -> Values:
    """Not by `[]`, which would choose a backend. One that needs a screen or a notebook stays with the script."""
    values = dict(dict.items(parameters))
    if str(values.get("backend")).lower() not in ("agg", "cairo", "pdf", "pgf", "ps", "svg"):
        values.pop("backend", None)
    return {key: value for key, value in values.items() if key not in ("interactive", "backend_fallback")}


def _write_matplotlib(matplotlib: Any, values: Values) -> None:
    with warnings.catch_warnings(action="ignore"):
        matplotlib.rcParams.update(values)


# The number of threads is left out: each worker has its own share of the cores.
_TORCH_DEFAULTS = {
    "set_grad_enabled": True,
    "set_float32_matmul_precision": "highest",
    "set_default_device": "cpu",
    "deterministic": (False, False),
    "cudnn": (True, False, False),
}


def _read_torch(torch: Any) -> Values:
    cudnn = torch.backends.cudnn
    return {
        "set_default_dtype": torch.get_default_dtype(),
        "set_grad_enabled": torch.is_grad_enabled(),
        "set_float32_matmul_precision": torch.get_float32_matmul_precision(),
        "set_default_device": str(getattr(torch, "get_default_device", lambda: "cpu")()),
        "deterministic": (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        "cudnn": (cudnn.enabled, cudnn.deterministic, cudnn.benchmark),
    }


def _write_torch(torch: Any, values: Values) -> None:
    _call_setters(torch, {key: value for key, value in values.items() if key.startswith("set_")})
    if "deterministic" in values:
        torch.use_deterministic_algorithms(values["deterministic"][0], warn_only=values["deterministic"][1])
    if "cudnn" in values:
        cudnn = torch.backends.cudnn
        cudnn.enabled, cudnn.deterministic, cudnn.benchmark = values["cudnn"]


# Devices and caches are left out: they belong to the machine.
_JAX_DEFAULTS = {
    "jax_enable_x64": False,
    "jax_default_matmul_precision": None,
    "jax_default_prng_impl": "threefry2x32",
    "jax_threefry_partitionable": True,
    "jax_random_seed_offset": 0,
    "jax_numpy_dtype_promotion": "standard",
    "jax_numpy_rank_promotion": "allow",
    "jax_debug_nans": False,
    "jax_debug_infs": False,
    "jax_disable_jit": False,
}


def _read_jax(jax: Any) -> Values:
    values = {name: value for name, value in jax.config.values.items() if name in _JAX_DEFAULTS}
    return {name: getattr(value, "value", value) for name, value in values.items()}  # some are enums


def _write_jax(jax: Any, values: Values) -> None:
    for name, value in values.items():
        jax.config.update(name, value)


_MPMATH_DEFAULTS = {("mp", "prec"): 53, ("mp", "trap_complex"): False, ("mp", "pretty"): False, ("iv", "prec"): 53}


def _read_mpmath(mpmath: Any) -> Values:
    return {(context, name): getattr(getattr(mpmath, context), name) for context, name in _MPMATH_DEFAULTS}


def _write_mpmath(mpmath: Any, values: Values) -> None:
    for (context, name), value in values.items():
        setattr(getattr(mpmath, context), name, value)


_TABLE = {
    "sys": _Library(_read_sys, lambda _: {"setrecursionlimit": 1000, "set_int_max_str_digits": 4300}, _call_setters),
    "warnings": _Library(script_warnings.read, lambda _: {}, script_warnings.write, script_warnings.scripts_own),
    "logging": _Library(script_logging.read, script_logging.defaults, script_logging.write, script_logging.scripts_own),
    "decimal": _Library(lambda decimal: _decimal_values(decimal.getcontext()), _decimal_defaults, _write_decimal),
    "numpy": _Library(
        lambda np: np.geterr() | np.get_printoptions() | {"call": np.geterrcall()},
        lambda _: _NUMPY_ERRORS | _NUMPY_PRINTING | {"call": None},
        _write_numpy,
    ),
    "pandas": _Library(
        _read_pandas,
        lambda pd: {key: option.defval for key, option in pd._config.config._registered_options.items()},
        _write_pandas,
    ),
    "sklearn": _Library(
        lambda sklearn: sklearn.get_config(),
        lambda sklearn: sklearn._config._global_config,
        lambda sklearn, values: sklearn.set_config(**values),
    ),
    "matplotlib": _Library(
        lambda matplotlib: _matplotlib_values(matplotlib.rcParams),
        lambda matplotlib: _matplotlib_values(matplotlib.rcParamsOrig),
        _write_matplotlib,
    ),
    "torch": _Library(_read_torch, lambda torch: _TORCH_DEFAULTS | {"set_default_dtype": torch.float32}, _write_torch),
    "jax": _Library(_read_jax, lambda _: _JAX_DEFAULTS, _write_jax),
    "mpmath": _Library(_read_mpmath, lambda _: _MPMATH_DEFAULTS, _write_mpmath),
}
