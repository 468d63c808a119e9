import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from registry import ChangedError, Registry, RegistryError, groups
from registry.inputs.groups import group_order, group_parquet, group_sources
from registry.inputs.groups.grouping import split_groups
from registry.store import group_rows
from registry.store.group_rows import GroupReader
from registry.store.storage import posix
from registry.store.storage.locations import open_files


@pytest.fixture
def reg(tmp_path):
    return Registry(tmp_path / "registry")


@pytest.fixture
def files(tmp_path):
    (tmp_path / "files").mkdir()
    return open_files(tmp_path / "files")


def total():
    return lambda group: sum(group["x"].to_pylist())


def split(source, files, by=("g",)):
    return split_groups(source, list(by), files, "jobs", lambda digest: False)


def loaded(files, result):
    return list(map(GroupReader(files).load, result.places))


def test_no_group_is_dropped_and_no_key_converted(reg, tmp_path):
    sizes = {None: 3, "a/b": 4, "NA": 5, "007": 6, "7": 7, "": 8, "huge": 200_000}
    sizes |= {f"site {number}": 20 for number in range(293)}
    keys = pa.array([key for key, size in sizes.items() for _ in range(size)])
    keys = keys.take(np.random.default_rng(0).permutation(len(keys)))
    pq.write_table(pa.table({"g": keys, "x": np.arange(len(keys))}), tmp_path / "a[1].parquet", row_group_size=30_000)

    def describe(group):
        (key,) = set(group["g"].to_pylist())
        rows = group["x"].to_pylist()
        return {"seen": key, "size": len(rows), "ordered": rows == sorted(rows)}

    found = reg.map(describe, groups(tmp_path / "a[1].parquet", by="g")).submit(workers=2).reduce().to_pylist()
    assert len(found) == 300
    assert {row["g"]: row["size"] for row in found} == sizes
    assert all(row["seen"] == row["g"] and row["ordered"] for row in found)


@pytest.mark.parametrize("make", [pa.table, pd.DataFrame, pl.DataFrame])
def test_a_group_is_of_the_kind_that_was_given(reg, make):
    table = make({"g": [2, 1, 2, 2], "h": ["a", "a", "b", "a"], "x": [1, 2, 4, 8]})
    jobs = reg.map(lambda group: {"kind": type(group).__module__, "k": len(group)}, groups(table, by=["g", "h"]))
    found = jobs.submit(workers=1).reduce("SELECT g, h, k, kind FROM results ORDER BY job_id").to_pylist()
    assert [(row["g"], row["h"], row["k"]) for row in found] == [(1, "a", 1), (2, "a", 2), (2, "b", 1)]
    assert {row["kind"] for row in found} == {type(table).__module__}


@pytest.mark.parametrize(("on_change", "done", "sums"), [("keep", 3, [1, 2, 4, 8]), ("rerun", 2, [1, 20, 4, 8])])
def test_a_changed_group_is_a_change_to_that_job_alone(reg, tmp_path, on_change, done, sums):
    path = tmp_path / "data.parquet"
    pq.write_table(pa.table({"g": ["a", "b", "c"], "x": [1, 2, 4]}), path)
    assert list(reg.map(total(), groups(path, by="g"), name="total").submit(workers=1).results()) == [1, 2, 4]

    pq.write_table(pa.table({"g": ["d", "c", "b", "a"], "x": [8, 4, 20, 1]}), path, row_group_size=1)
    reg = Registry(tmp_path / "registry")
    with pytest.raises(ChangedError):
        reg.map(total(), groups(path, by="g"), name="total")
    assert len(reg.jobs) == 3
    assert len(list(tmp_path.rglob("*.groups"))) == 1
    jobs = reg.map(total(), groups(path, by="g"), name="total", on_change=on_change)
    assert (jobs.status().done, len(reg.jobs)) == (done, 4)
    assert list(jobs.submit(workers=1).results()) == sums


def test_a_group_that_has_not_run_takes_its_new_rows(reg, tmp_path):
    reg.map(total(), groups(pa.table({"g": [1, 2], "x": [1, 2]}), by="g"), name="total")
    jobs = reg.map(total(), groups(pa.table({"g": [1, 2], "x": [1, 5]}), by="g"), name="total")
    assert list(jobs.submit(workers=1).results()) == [1, 5]
    assert len(reg.jobs) == 2


def test_going_back_to_the_earlier_rows_is_a_change_too(reg):
    for x in (1, 2, 1):
        jobs = reg.map(total(), groups(pa.table({"g": [1], "x": [x]}), by="g"), name="total", on_change="rerun")
        assert list(jobs.submit(workers=1).results()) == [x]


def test_an_unchanged_file_is_not_read_again(reg, tmp_path, monkeypatch):
    pq.write_table(pa.table({"g": [1, 2], "x": [1, 2]}), tmp_path / "data.parquet")
    reg.map(total(), groups(tmp_path / "data.parquet", by="g"), name="total")
    monkeypatch.delattr(group_parquet, "_reading")
    assert len(reg.map(total(), groups(tmp_path / "data.parquet", by="g"), name="total")) == 2


def test_a_rewrite_with_the_same_size_footer_and_mtime_is_noticed(files, tmp_path):
    path, x = tmp_path / "data.parquet", np.arange(50_000)
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(pa.table({"x": x, "g": x % 2}), path, **options)
    before, first = path.stat(), split(path, files)
    pq.write_table(pa.table({"x": np.where(x == 1, 3, x), "g": x % 2}), path, **options)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = split(path, files)
    assert path.stat().st_size == before.st_size and first.digest != second.digest
    assert [a == b for a, b in zip(first.digests, second.digests, strict=True)] == [True, False]


@pytest.mark.parametrize("index", [None, "when", ["kind", "mixed"]])
@pytest.mark.parametrize("by", [["g"], ["kind", "some"], ["bin"]])
def test_pandas_groups_equal_those_of_groupby(files, index, by):
    row = np.arange(12)
    frame = pd.DataFrame(
        {
            "g": ["b", None, "007"] * 4,
            "kind": pd.Categorical(["lo", "hi"] * 6, ["lo", "mid", "hi"], ordered=True),
            "some": pd.array([1, None, 2**60 + 1] * 4, "Int64"),
            "mixed": pd.Series([1, None, "a", 2**70] * 3, dtype=object),
            "lists": [[1, 2.5], (1,), {"a"}] * 4,
            "text": pd.Series(["a"] * 12, dtype=object),
            "when": pd.date_range("2024-01-01", periods=12, tz="Europe/Paris").where(row > 0),
            "month": pd.period_range("2024-01", periods=12, freq="M"),
            "bin": pd.cut(row, 2),
            "z": row * 1j,
            0: row.astype("float32"),
        }
    )
    frame = frame.set_index(index) if index else frame
    expected = [group for _, group in frame.groupby(by, dropna=False, observed=True)]
    for group, other in zip(loaded(files, split(frame, files, by)), expected, strict=True):
        pd.testing.assert_frame_equal(group, other, check_exact=True)


@pytest.mark.parametrize("keys", [[1, 1], [1, 2]])
def test_a_pandas_group_can_be_changed_in_place(files, keys):
    frame = pd.DataFrame({"g": keys, "x": 0.5, "n": pd.array([1, 2]), "c": pd.Categorical(["a", "b"]), "s": "a"})
    place, reader = split(frame, files).places[0], GroupReader(files)
    group = reader.load(place)
    for position, value in enumerate([9, 9.0, 9, "b", "z"]):
        group.iloc[0, position] = value
    pd.testing.assert_frame_equal(reader.load(place), frame[frame.g == 1])


def test_other_groups_do_not_count_in_a_pandas_group_s_digest(files):
    def digests(keys, **more):
        return split(pd.DataFrame({"g": pd.Categorical(keys), **more}), files).digests

    assert digests(["a", "b", "c"], x=[{1}, "b", None])[1:] == digests(["b", "c", "d"], x=["b", None, 1])[:2]
    assert digests(["a"]) != digests(["a", "a"])


def test_polars_groups_keep_their_types(files):
    frame = pl.DataFrame(
        {"g": ["b", None, "b"], "e": ["x", "y", "x"], "s": [{"a": ["t"]}, None, {"a": []}]},
        schema_overrides={"g": pl.Categorical, "e": pl.Enum(["y", "x", "z"])},
    )
    first, second = loaded(files, split(frame, files))
    assert first.schema == frame.schema and first.equals(frame[[0, 2]]) and second.equals(frame[[1]])


SCHEMA = pa.schema(
    {
        "g": pa.int8(),
        "text": pa.string_view(),
        "flags": pa.list_(pa.bool_()),
        "pair": pa.struct({"a": pa.string(), "b": pa.int64()}),
    }
)
texts = st.none() | st.text("ab", max_size=2)
records = st.fixed_dictionaries(
    {
        "g": st.none() | st.integers(0, 4),
        "text": texts,
        "flags": st.none() | st.lists(st.none() | st.booleans(), max_size=2),
        "pair": st.none() | st.fixed_dictionaries({"a": texts, "b": st.none() | st.integers(0, 1)}),
    }
)


@settings(max_examples=60)
@given(st.lists(records, max_size=25), st.integers(1, 9), st.sampled_from([50, 300, 1 << 20]), st.booleans())
def test_groups_and_digests_depend_on_the_rows_alone(files, rows, step, memory, presorted):
    expected = [group for key in [*range(5), None] if (group := [row for row in rows if row["g"] == key])]
    whole = split(pa.Table.from_pylist(rows, SCHEMA), files)
    table = pa.Table.from_pylist([row for group in expected for row in group] if presorted else rows, SCHEMA)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(group_order, "SORT_BYTES", memory)
        patch.setattr(group_order, "FAN_OUT", 2)
        patch.setattr(group_rows, "FILE_BYTES", memory * 10)
        patch.setattr(group_sources, "rows_at_once", lambda *_: step)
        pieces = split(table, files)
    assert [group.to_pylist() for group in loaded(files, pieces)] == expected
    assert all(group.schema == SCHEMA for group in loaded(files, pieces))
    assert pieces.digests == whole.digests


def test_different_rows_have_different_digests(files):
    cells = [[["a", "b"]], [["ab"]], [["a"], ["b"]], [["b"], ["a"]], [["ab", ""]], [[""]], [[None]], [[]], [None]]
    tables = [pa.table({"g": [1] * len(x), "x": pa.array(x, pa.list_(pa.string()))}) for x in cells]
    assert len({split(table, files).digests[0] for table in tables}) == len(cells)


def test_equal_floats_are_one_group_and_nan_is_not_null(files):
    result = split(pa.table({"g": [0.0, float("nan"), None, -0.0, -float("nan")]}), files)
    assert repr(result.keys["g"].to_pylist()) == "[0.0, nan, None]"
    assert [len(group) for group in loaded(files, result)] == [2, 2, 1]


@pytest.mark.parametrize("pattern", ["", "*/*/*.parquet", "g=*"])
def test_folder_names_are_columns(files, tmp_path, pattern):
    table = pa.table({"g": ["007", "a/b", None, "007"], "year": [2023, 2023, 2024, 2024], "x": [1, 2, 3, 4]})
    pq.write_to_dataset(table, tmp_path / "outer=1", partition_cols=["g", "year"])
    (tmp_path / "outer=1" / "_SUCCESS").touch()
    found = [group.select(table.column_names) for group in loaded(files, split(tmp_path / "outer=1" / pattern, files))]
    assert found == [table.take([0, 3]), table.take([1]), table.take([2])]


def test_many_small_groups_share_a_file_and_a_worker_reads_little_of_it(files):
    row = np.arange(300_000)
    table = pa.table({"g": row % 100_000, "x": np.sqrt(row)})
    result = split(table, files)
    (ref,) = result.files
    with open(files.where(ref["path"]), "r+b") as file:
        file.truncate(ref["size"] // 10)
    assert len(set(result.digests)) == 100_000
    assert GroupReader(files).load(result.places[5]) == table.filter(pc.field("g") == 5)


def test_damage_is_named(files):
    result = split(pa.table({"g": [1], "x": ["some text"]}), files)
    path = Path(files.where(result.files[0]["path"]))
    path.write_bytes(path.read_bytes().replace(b"some", b"same"))
    with pytest.raises(RegistryError, match="is damaged"):
        loaded(files, result)
    path.unlink()
    with pytest.raises(RegistryError, match="is missing"):
        loaded(files, result)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.EDQUOT, "Disk quota exceeded")])
def test_a_failure_leaves_no_files(files, monkeypatch, failure):
    write = posix._write_all

    def fail_in_the_third_file(descriptor, data):
        if len(files.list("jobs")) == 3:
            raise failure
        write(descriptor, data)

    monkeypatch.setattr(posix, "_write_all", fail_in_the_third_file)
    monkeypatch.setattr(group_rows, "FILE_BYTES", 1)
    with pytest.raises((KeyboardInterrupt, RegistryError)):
        split(pa.table({"g": np.arange(400_000) % 4}), files)
    assert files.list("jobs") == []


def test_wrong_input_is_refused_with_its_cause(reg, tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    pq.write_table(pa.table({"site": [1], "x": [2**60 + 1]}), folder / "a.parquet")
    pq.write_table(pa.table({"site": [1], "x": [0.5]}), folder / "b.parquet")
    (tmp_path / "data.csv").write_text("site,x\n1,2\n")
    for source, by, message in [
        (folder / "a.parquet", "Site", "Did you mean 'site'"),
        (folder, "site", r"b\.parquet does not have the same columns as .*a\.parquet"),
        (folder / "*.pq", "site", "no Parquet files"),
        (tmp_path / "data.csv", "site", "can't be read as Parquet"),
        (pa.table({"site": [[1]]}), "site", "plain values"),
        ([1, 2], "site", "list"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            reg.map(total(), groups(source, by=by))
    assert len(reg.jobs) == 0


def test_an_empty_table_has_no_jobs(reg):
    assert len(reg.map(total(), groups(pa.table({"g": [1], "x": [1]})[:0], by="g"))) == 0


def test_the_example(tmp_path):
    example = Path(__file__).parents[2] / "docs" / "examples" / "fit_groups.py"
    done = subprocess.run([sys.executable, example, tmp_path / "registry"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "equal" in done.stdout
