"""The names in our code that registries hold. Each must go on resolving for ever.

- Pickles name the loaders in `freezing.byvalue`, `pickles`, `type_hints`, `lazy_imports`, `shared_values` and
  `exceptions`, and call them with the signatures that they have. Those of format 1 name them by the paths in `_MOVED`.
- Pickles that held a secret name the loaders in `freezing.pickled_secrets`.
- Frozen code names `worker.job.current_job`, `adapters.command.Command`, and what is in `adapters.callers`.
- Classes that went by value name cloudpickle's private `_make_skeleton_class`, `_make_skeleton_enum` and
  `_class_setstate`. The digests of groups hold those of `joblib.hash`. tests/release pins both.
- The module of `grid`, `rows` and `groups` enters fingerprints, so `inputs.specs` gives them their first path.
- The labels of digests, such as "helper x", are compared with stored ones.
- Submissions name the classes of backends.
- JSON keys: see `store.format.documents`.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "registry.define.specs": "registry.inputs.specs",
    "registry.values.byvalue": "registry.freezing.byvalue",
    "registry.values.pickles": "registry.freezing.pickles",
}


class MovedModules:
    """An import hook by which an old path gives the module itself, and not a second copy of it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_MOVED[module.__name__])
