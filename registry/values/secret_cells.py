"""Finding a secret among arguments, which are stored as they are."""

from collections.abc import Iterator

import pyarrow as pa

from registry.base import secrets


def find_secret(table: pa.Table) -> tuple[str, str] | None:
    """The name of a column that holds a secret, and that of its variable."""
    if not (known := secrets.current()):
        return None
    import pyarrow.compute as pc

    for column_name, column in zip(table.column_names, table.columns, strict=True):
        for texts in (texts for chunk in column.chunks for texts in _texts(chunk)):
            for value, variable in known.names.items():
                if pc.match_substring(texts, value.encode(errors="surrogateescape")).true_count:
                    return column_name, variable
    return None


def refusal(what: str, variable: str) -> ValueError:
    return ValueError(
        f"{what} holds the value of {variable}, a secret, and arguments are stored as they are. Let the function "
        f"get it from a global, from const= or from os.environ[{variable!r}]: then only its name is stored."
    )


def _texts(array: pa.Array) -> Iterator[pa.Array]:
    """Its text and bytes, at any depth."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        yield from _texts(array.dictionary)
    elif pa.types.is_struct(kind):
        yield from (texts for field in array.flatten() for texts in _texts(field))
    elif pa.types.is_map(kind):
        yield from _texts(array.values)
    elif pa.types.is_nested(kind) and not pa.types.is_union(kind):
        yield from _texts(array.flatten())
    elif str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary"):
        yield array.cast(pa.large_binary())
