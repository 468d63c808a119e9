"""The tables that can be split into groups, behind one interface."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import pyarrow as pa

from registry.base.errors import suggest


class GroupTable:
    """Rows to split. They may carry extra columns, to group or to digest by, that are not stored."""

    kind = "arrow"
    objects: tuple[str, ...] = ()
    schema: pa.Schema  # of the stored columns
    key_columns: list[str]
    digest_columns: list[str]
    heading: bytes  # what a function can see of the table, apart from its rows
    size: int  # roughly, in bytes of memory

    def digest(self) -> str:
        """Of the whole input. It is asked for first, and nothing else need work before `open`."""
        raise NotImplementedError

    def open(self) -> None:
        pass

    def tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """All rows, in order, with `workable` types."""
        raise NotImplementedError

    def key_values(self, position: int, keys: pa.Array) -> Any:
        """The values that distinct cells of a key column stand for."""
        kind = self.schema.field(self.key_columns[position]).type
        return pa.ExtensionArray.from_storage(kind, keys) if isinstance(kind, pa.BaseExtensionType) else keys

    def _describe(self, schema: pa.Schema, by: list[str]) -> None:
        if repeated := [name for name in schema.names if len(schema.get_all_field_indices(name)) > 1]:
            raise _several_columns(repeated[0])
        check_keys(by, schema.names)
        self.schema, self.key_columns, self.digest_columns = schema, by, schema.names
        self.heading = sha256(repr((self.kind, [(each.name, str(each.type)) for each in schema])).encode()).digest()


class ArrowSource(GroupTable):
    def __init__(self, table: Any, by: list[str]) -> None:
        table = pa.Table.from_batches([table]) if isinstance(table, pa.RecordBatch) else table
        self._describe(table.schema, by)
        self._table = workable(table)
        self.size = self._table.nbytes

    def digest(self) -> str:
        return self._digest_of(self._table, self.key_columns)

    def tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        table = self._table.select(columns) if columns else self._table
        step = rows_at_once(len(table), self.size)
        for start in range(0, len(table), step):
            yield table.slice(start, step)

    def _digest_of(self, table: pa.Table, details: object) -> str:
        from registry.inputs.groups.group_digests import RowDigest

        digest = RowDigest(self.heading + repr(details).encode())
        digest.add(table)
        return digest.text()


class PolarsSource(ArrowSource):
    kind = "polars"

    def __init__(self, frame: Any, by: list[str]) -> None:
        import polars

        for name, dtype in frame.schema.items():
            try:
                kept = dtype != polars.Object and polars.from_arrow(frame[:0, [name]].to_arrow()).dtypes == [dtype]
            except pa.ArrowException:
                kept = False
            if not kept:
                raise TypeError(f"Column {name!r} is of type {dtype}, which Arrow can't hold. Cast it or leave it out.")
        super().__init__(frame.to_arrow(), by)
        # Arrow's type does not tell one Enum from another.
        self.heading += sha256(repr([(n, t) for n, t in frame.schema.items() if n not in by]).encode()).digest()


class PandasSource(ArrowSource):
    kind = "pandas"

    def __init__(self, frame: Any, by: list[str]) -> None:
        from registry.values.pandas_rows import fingerprint, is_pickled, pack, parts_of

        labels, parts = [*frame.columns, *frame.index.names], parts_of(frame)
        check_keys(by, [label for label in labels if isinstance(label, str)])
        if repeated := [name for name in by if list(frame.columns).count(name) > 1]:
            raise _several_columns(repeated[0])
        self._keys = [parts[labels.index(name)] for name in by]
        table = pack(frame)
        self.schema, self.digest_columns = table.schema, []
        self._whole, self._by = [], by
        described: list[object] = [self.kind, fingerprint(frame.attrs)]
        for position, (label, part) in enumerate(zip(labels, parts, strict=True)):
            name = str(position)
            if is_pickled(part.dtype):
                name = f"digest {position}"
                table = table.append_column(name, pa.array(map(fingerprint, part), pa.large_binary(), size=len(part)))
            self._whole.append(name)
            categories = getattr(part.dtype, "categories", None)
            # Row numbers, and the codes of a key's categories, shift when other groups gain or lose rows.
            if position == frame.shape[1] == len(parts) - 1 and label is None and part.dtype.kind in "iu":
                continue
            described.append((label, str(part.dtype)))
            if categories is not None:
                if label in by:
                    name = f"digest {position}"  # all that is left to tell is how many rows there are
                    table = table.append_column(name, pa.nulls(len(part)))
                else:
                    described.append((part.dtype.ordered, str(categories.dtype), categories.tolist()))
            self.digest_columns.append(name)
        self.heading = sha256(repr(described).encode()).digest()
        self._table, self.size = workable(table), table.nbytes

    def digest(self) -> str:
        categories = [key.dtype.categories.tolist() for key in self._keys if hasattr(key.dtype, "categories")]
        return self._digest_of(self._table.select(self._whole), (self._by, categories))

    def open(self) -> None:
        """Let pandas say which keys are equal: it can for any dtype, and its own groupby is what users expect."""
        self.key_columns, self._distinct = [], []
        for name, key in zip(self._by, self._keys, strict=True):
            try:
                codes, distinct = _factorize(key)
            except TypeError as error:
                raise TypeError(f"Can't group by {name!r}: {error}. Group by a column of plain values.") from error
            self.key_columns.append(f"key {name}")
            self._distinct.append(distinct)
            self._table = self._table.append_column(self.key_columns[-1], pa.array(codes, mask=codes < 0))

    def key_values(self, position: int, keys: pa.Array) -> Any:
        distinct = self._distinct[position]
        if hasattr(distinct.dtype, "categories"):
            distinct = distinct.categories.take(distinct.codes)
        if distinct.dtype.kind in "biufmM" or str(distinct.dtype) in ("str", "string"):
            values = pa.array(distinct).take(keys)
            return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        cells = distinct.tolist()
        return [None if code is None else cells[code] for code in keys.to_pylist()]


def _factorize(key: Any) -> Any:
    try:
        return key.factorize(sort=True)
    except TypeError:  # values without an order stay in the order that they come in
        return key.factorize()


def _several_columns(name: str) -> ValueError:
    return ValueError(f"The table has several columns named {name!r}. Rename all but one.")


def check_keys(by: list[str], names: list[str]) -> None:
    for name in by:
        if name not in names:
            raise ValueError(f"The table has no column {name!r} to group by. {suggest(name, names)}")


def rows_at_once(rows: int, size: int) -> int:
    """How many rows make a few megabytes."""
    return max(1, min(1 << 18, rows * (4 << 20) // max(size, 1)))


def workable(table: pa.Table) -> pa.Table:
    """The same values in types that Arrow can reorder, slice and join up at any size."""
    schema = pa.schema([_workable_field(field) for field in table.schema])
    return table.replace_schema_metadata() if schema == table.schema else table.cast(schema)


def _workable_field(field: pa.Field) -> pa.Field:
    kind = field.type
    if pa.types.is_union(kind) or pa.types.is_run_end_encoded(kind):
        raise TypeError(f"Column {field.name!r} is of type {kind}, which can't be split. Cast it or leave it out.")
    if pa.types.is_string_view(kind):
        return field.with_type(pa.large_string())
    if pa.types.is_binary_view(kind):
        return field.with_type(pa.large_binary())
    if pa.types.is_struct(kind):
        return field.with_type(pa.struct([_workable_field(child) for child in kind]))
    if pa.types.is_list(kind):
        return field.with_type(pa.list_(_workable_field(kind.value_field)))
    if pa.types.is_large_list(kind):
        return field.with_type(pa.large_list(_workable_field(kind.value_field)))
    return field
