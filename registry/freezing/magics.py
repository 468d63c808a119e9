"""The source of code that a notebook's magic has compiled, as `%%time` does, under a file name that has no lines."""

import ast
import sys
from collections.abc import Iterator
from types import CodeType

from registry.freezing.syntax import digest_in, parse, source_of

# By id, as in `syntax`.
_digests: dict[int, tuple[CodeType, bytes | None]] = {}


def digest_under_magic(code: CodeType) -> bytes | None:
    """The digest that this code would have in a plain cell. None if it did not come from a magic."""
    if "IPython" not in sys.modules or not code.co_filename.startswith("<") or source_of(code) is not None:
        return None
    if id(code) not in _digests:
        found = (digest_in(code, text) for text in _magic_bodies() if code.co_name.strip("<>") in text)
        _digests[id(code)] = code, next(filter(None, found), None)
    return _digests[id(code)][1]


def _magic_bodies() -> Iterator[str]:
    """The Python that each magic of this session was given, the latest first."""
    if (shell := sys.modules["IPython"].get_ipython()) is None:
        return
    # A cell that is run without history is still among the compiled ones.
    lines = [entry[2] for entry in list(sys.modules["linecache"].cache.values()) if len(entry) == 4]
    cells = [*("".join(cell) for cell in lines if len(cell) < 500), *shell.history_manager.input_hist_parsed]
    while cells:
        cell = cells.pop()
        tree = parse(cell) if "get_ipython().run_" in cell else None
        if tree:
            for node in ast.walk(tree):
                if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in (
                    "run_cell_magic",
                    "run_line_magic",
                ):
                    body = node.args[-1] if node.args else None
                    if isinstance(body, ast.Constant) and isinstance(body.value, str):
                        cells.append(text := shell.transform_cell(body.value))  # it may begin with another magic
                        yield text
