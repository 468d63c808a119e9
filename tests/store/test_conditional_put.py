"""An S3 clone that ignores If-None-Match can hold a copy, but takes no commit."""

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from registry import Registry, RegistryError
from registry.store.format.commits import CloseCommit
from registry.store.store import Store


@pytest.fixture
def clone(monkeypatch):
    class Clone(MemoryFileSystem):
        store, pseudo_dirs, cachable = {}, [""], False
        has_conditions, probes = False, 0

        def pipe_file(self, path, value, mode="overwrite", **_):
            Clone.probes += value == b"first"
            if mode == "create" and self.has_conditions and self.exists(path):
                raise FileExistsError(path)
            super().pipe_file(path, value)

    monkeypatch.setattr(fsspec.core, "url_to_fs", lambda url, **_: (Clone(), url.removeprefix("s3:/")))
    return Clone


def test_a_copy_is_read_but_not_changed_until_the_store_has_conditional_put(reg, clone):
    reg.map(abs, [-1, -2]).submit(chunks=1).wait()
    reg.map(abs, [-3])
    reg.copy_to("s3://bucket/copy")
    copy, before = Registry("s3://bucket/copy"), set(clone.store)
    assert (copy.status().done, list(copy.results(default=None)), clone.probes) == (2, [1, 2, None], 0)

    def commit():
        Store("s3://bucket/copy").log.commit(lambda _: CloseCommit("any", (), ()))

    for change in (copy.submit, lambda: copy.map(abs, [-4]), copy.executor, copy.sync, commit):
        with pytest.raises(RegistryError, match="conditional put"):
            change()
    assert set(clone.store) == before

    clone.has_conditions, clone.probes = True, 0
    for x in (-4, -5):
        copy.map(abs, [x])
    assert (copy.status().total, clone.probes) == (5, 1)
