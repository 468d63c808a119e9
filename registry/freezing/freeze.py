"""Freezes a function, with all that it needs, for workers that start later.

The script's functions and classes travel by value. Local modules travel as source, together with the values that
the driver has for the globals in use, since importing a module again doesn't bring back what was done to it.
"""

import functools
import hashlib
import json
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import FunctionType, MethodType, ModuleType
from typing import Any

from registry.base import secrets
from registry.base.errors import warn
from registry.freezing import byvalue, pickles
from registry.freezing.bundle import LARGE, Bundle, SeparateValue
from registry.freezing.describe import origins
from registry.freezing.describe.fingerprint import SCALARS, UsedGlobal, Walk
from registry.freezing.describe.generators import warn_of_shared
from registry.freezing.describe.outside import Outside
from registry.freezing.describe.reach import NAMED_BY_ARGUMENT, Reach, label_of
from registry.freezing.describe.sources import ModuleSource, assignment, definitions
from registry.freezing.describe.syntax import command_text, is_edited, read_source, source_of, tree_digest
from registry.freezing.live_code import LiveCode
from registry.freezing.modules import ModuleAssignment, assignments_of, changed_constants, local_modules
from registry.freezing.settings import script_settings
from registry.freezing.thaw import ObjectStore


@dataclass(frozen=True)
class FrozenCode:
    dependencies: dict[str, str]  # a digest for each thing whose change may change the results
    format_1_dependencies: dict[str, str]  # the same, as far as format 1 holds them
    # The same with the values of secrets, as in the maps that version 2 made. Empty if it holds no secret.
    unconcealed_dependencies: dict[str, str]
    stamp: str  # a digest of the source texts and the surroundings
    settings: script_settings.ScriptSettings
    live: LiveCode
    outside: Outside
    const: Mapping[str, Any]
    _bundle: Bundle
    _sources: dict[str, Any]
    _surroundings: dict[str, Any]
    _stored: dict[str, Any] | None = None

    @property
    def module_names(self) -> list[str]:
        """Of the local modules that travel with it."""
        return list(self._sources["modules"])

    @property
    def has_secrets(self) -> bool:
        return self._bundle.has_secrets

    def noting(self, **notes: str) -> "FrozenCode":
        """With further fields for its record."""
        return replace(self, _surroundings=self._surroundings | notes)

    def as_async(self) -> "FrozenCode":
        return self.noting(**{"async": "yes"})

    def detached(self, objects: ObjectStore) -> "FrozenCode":
        """For storing later. Large arrays are not copied when they are frozen, so code with any is stored now."""
        values = [self._bundle.main, *self._bundle.separate_values.values()]
        return replace(self, _stored=self.store(objects)) if any(value.buffers for value in values) else self

    def store(self, objects: ObjectStore) -> dict[str, Any]:
        """Write the objects, and return the record that `thaw` needs."""
        return self._record(objects.put)

    @functools.cached_property
    def bundle_name(self) -> str:
        """What the record would have as its "bundle". It differs if any value does, even in the order of a dict."""
        return str(self._record(lambda data: hashlib.sha256(data).hexdigest())["bundle"])

    def _record(self, put_object: Callable[[bytes | memoryview], str]) -> dict[str, Any]:
        if self._stored:
            return dict(self._stored)
        names: list[str] = []

        def put(data: bytes | memoryview) -> str:
            names.append(put_object(data))
            return names[-1]

        def place(data: bytes | None) -> bytes | str | None:
            return put(data) if data and len(data) >= LARGE else data

        def entry(separate: SeparateValue) -> tuple[Any, ...]:
            buffers = [put(buffer.raw()) for buffer in separate.buffers]
            return separate.place, separate.digest, place(separate.data), buffers

        contents = {
            "sources": place(json.dumps(self._sources).encode()),
            "main": entry(self._bundle.main),
            "pieces": {key: entry(separate) for key, separate in self._bundle.separate_values.items()},
            "script settings": self.settings.pickled,
        }
        bundle = put(pickle.dumps(contents, 5))
        record = {"bundle": bundle, "objects": sorted(set(names)), "settings": self.settings.digest}
        return record | self._surroundings | ({"secrets": secrets.MARK} if self.has_secrets else {})


def freeze(
    fn: Callable[..., Any], const: Mapping[str, Any], samples: Iterable[Any] = (), *, exactly: bool = False
) -> FrozenCode:
    """Call it before encoding a map's arguments: it also makes them see the user's classes as they are now.

    `samples` are arguments, or collections of them. The globals that their strings name are frozen too.
    For `exactly`, see `Walk`.
    """
    pickles.forget()
    samples = list(samples)
    try:
        reach = Reach(fn, const, closely=True, exactly=exactly, conceals=True)
        format_1_reach = Reach(fn, const, closely=False) if reach.walk.saw_more or reach.walk.saw_secret else reach
        in_own_strings = reach.follow_strings()
        in_arguments = reach.follow_arguments(samples)
    except RecursionError:
        raise TypeError(f"The {label_of(fn)}, or its const, holds a value that is nested too deeply to store") from None
    walk, used = reach.walk, [*reach.used, *in_own_strings, *in_arguments]
    warn_of_shared(walk.generators)

    texts = _script_texts(walk.functions)
    modules = local_modules(_needed_modules(walk, used), texts.values())
    filled = _filled_modules(modules, walk.functions)
    bundle = Bundle(modules.keys() - filled, {*filled, "__main__"}, reach.in_strings)
    constants = list(changed_constants({name: modules[name] for name in modules if name not in filled}))
    assignments = assignments_of(walk, used, bundle, constants)
    _dump(bundle, walk, (fn, dict(const), assignments), assignments)

    def digests(found: list[UsedGlobal], suffix: str = "") -> list[tuple[str, bytes]]:
        others = (each for each in found if not _is(each, fn))
        return [(f"{each.kind} {each.name}{suffix}", _digest(each, bundle, modules)) for each in others]

    dependencies = reach.digests + digests(reach.used + in_own_strings) + digests(in_arguments, NAMED_BY_ARGUMENT)
    unconcealed = []
    if walk.saw_secret:
        plain = Reach(fn, const, closely=True, exactly=exactly)
        unconcealed = plain.digests + digests(plain.with_strings())
        unconcealed += digests(plain.follow_arguments(samples), NAMED_BY_ARGUMENT)
    format_1_dependencies = format_1_reach.digests + digests(format_1_reach.used)
    texts |= _script_texts(bundle.functions)
    frozen_files = {source.file for source in modules.values()}
    sources = {
        "modules": {name: [*source, name in filled] for name, source in modules.items()},
        "scripts": {file: text for file, text in texts.items() if file not in frozen_files},
        "classes": sorted(_class_names(walk)),
        "package": getattr(sys.modules["__main__"], "__package__", None),
    }
    surroundings = {
        "python": origins.PYTHON,
        "folder": os.getcwd(),
        "path": list(dict.fromkeys(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))),
    }
    # A notebook names a cell's file after the kernel's process, so only the texts count.
    stamped = [sources["modules"], sorted(set(texts.values())), surroundings, [item[1:] for item in constants]]
    stamp = hashlib.sha256(Walk(conceals=True).digest(stamped)).hexdigest()[:32]
    settings = script_settings.capture()
    settings = settings._replace(pickled={name: bundle.concealed(data) for name, data in settings.pickled.items()})
    return FrozenCode(
        _merged(dependencies),
        _merged(format_1_dependencies),
        _merged(unconcealed),
        stamp,
        settings,
        LiveCode.of(walk, used),
        Outside.of(walk, fn, tells_order=not exactly),
        const,
        bundle,
        sources,
        surroundings,
    )


def _is(part: UsedGlobal, fn: object) -> bool:
    return part.namespace is not None and part.namespace[part.key] is fn


def _merged(digests: list[tuple[str, bytes]]) -> dict[str, str]:
    by_label: dict[str, set[bytes]] = {}
    for label, digest in digests:
        by_label.setdefault(label, set()).add(digest)
    return {label: hashlib.sha256(b"".join(sorted(found))).hexdigest()[:16] for label, found in by_label.items()}


def _digest(part: UsedGlobal, bundle: Bundle, modules: dict[str, ModuleSource]) -> bytes:
    """Of a connection or the like, all that can be compared is the line that makes it."""
    if part.namespace is not None and bundle.is_left_to_import(part.namespace[part.key]):
        source = modules.get(part.namespace.get("__name__", ""))
        if source and (node := assignment(source.text or "", part.key)):
            # A library's live object may hold a thread's or a process's id.
            kind = type(part.namespace[part.key])
            lasting = kind in (dict, list, tuple) or origins.is_user_class(kind)
            return (part.digest if lasting else b"") + tree_digest(node)
    return part.digest


def _needed_modules(walk: Walk, used: list[UsedGlobal]) -> Iterator[str]:
    yield from (item.module for item in walk.imports)
    yield from (cls.__module__ for cls in walk.classes)
    namespaces = [function.__globals__ for function in walk.functions] + [part.namespace or {} for part in used]
    yield from (module.__name__ for namespace in namespaces if (module := origins.module_of(namespace)))


def _class_names(walk: Walk) -> set[str]:
    names = {f"{cls.__module__}:{cls.__qualname__}" for cls in walk.classes}
    return names | {":".join(place) for place, (kind, _) in definitions(walk.imports).items() if kind == "class"}


def _script_texts(functions: list[FunctionType]) -> dict[str, str]:
    """The text behind each file name, for tracebacks and for the imports in it."""
    texts = {}
    main = vars(sys.modules["__main__"])
    if isinstance(file := main.get("__file__"), str) and origins.is_user_file(file) and (text := read_source(file)):
        texts[file] = text
    elif not file and (text := command_text()):
        texts["<command>"] = text
    for function in functions:
        if origins.is_user_namespace(function.__globals__) and (text := source_of(function.__code__)):
            texts[function.__code__.co_filename] = text
    return texts


def _filled_modules(modules: dict[str, ModuleSource], functions: list[FunctionType]) -> set[str]:
    """The modules that running their source would not bring back. Like the script, they are filled by value."""
    filled = {name for name in modules if name in sys.modules and not byvalue.is_importable(sys.modules[name])}
    filled |= {name for name, source in modules.items() if source.file and source.text is None}
    for function in functions:
        module = origins.module_of(function.__globals__)
        if not module or module.__name__ not in modules or module.__name__ in filled:
            continue
        if function.__code__.co_filename == module.__file__ and is_edited(function.__code__):
            filled.add(module.__name__)
            warn(
                f"{module.__file__} no longer has the {function.__qualname__} that this process imported. Jobs will "
                "run the imported one. To use the file as it is now, reload the module or start Python again."
            )
    return filled


def _is_inside_library(label: str, walk: Walk) -> bool:
    """Whether a label of the walk's is a name that the user never gave."""
    if label.startswith(("global ", "const ", "helper ", "class ", "function ", "argument ")):
        return False
    if " of " not in label:  # an attribute of a class, which a library may have made on demand
        written = (cls for cls in walk.classes if origins.is_user_module(sys.modules.get(cls.__module__)))
        return not any(label.startswith(f"attribute {cls.__name__}.") for cls in written)
    return not any(label.endswith(f" {function.__name__}") for function in walk.functions)


def _dump(bundle: Bundle, walk: Walk, payload: tuple[Any, ...], assignments: list[ModuleAssignment]) -> None:
    code_like = (FunctionType, type, functools.partial, MethodType, byvalue.CACHED, staticmethod, classmethod)
    for label, value, size in walk.held:
        if size >= LARGE and not isinstance(value, (*code_like, property, functools.cached_property)):
            bundle.keep_apart(value, label)
    try:
        bundle.dump(payload, [*(item.value for item in assignments), *(value for _, value, _ in walk.held)])
    except Exception as error:
        # Data first, and the innermost first: a function fails only because of what it holds.
        suspects = sorted(
            walk.held, key=lambda held: (_is_inside_library(held[0], walk), isinstance(held[1], code_like))
        )
        failing = (label for label, value, _ in suspects if type(value) not in SCALARS and bundle.problem(value))
        raise TypeError(
            f"The {next(failing, 'function')} can't be pickled, so workers can't get it: {error}. "
            "Create such a thing inside the function, or at the top of a module that the script imports."
        ) from error
    script = "\n".join(_script_texts([]).values())
    for owner, name, value in assignments:
        assigned = isinstance(owner, ModuleType) and bundle.is_left_to_import(value)
        if assigned and re.search(rf"\b{owner.__name__.rpartition('.')[2]}\.{re.escape(name)} *=[^=]", script):
            raise TypeError(
                f"The script sets the global {owner.__name__}.{name} to a {type(value).__name__}, which can't be "
                "pickled, so workers can't get it. Create it inside the function, or at the top of that module."
            )
