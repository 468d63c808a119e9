"""Which kind of table a value is."""

import sys

_KINDS = (
    ("arrow", "pyarrow", "Table"),
    ("arrow", "pyarrow", "RecordBatch"),
    ("pandas", "pandas", "DataFrame"),
    ("polars", "polars", "DataFrame"),
)


def frame_kind(value: object) -> str | None:
    """One of "arrow", "pandas" and "polars", or None. A library that is not loaded can't have made the value."""
    for kind, module, name in _KINDS:
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return kind
    return None
