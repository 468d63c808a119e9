"""What particular file systems and servers do."""

import errno
import fcntl
import os
import stat
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import fsspec
import pytest

from registry import Registry, RegistryError
from registry.store.storage.locations import open_files


@pytest.fixture
def proxy():
    """Files behind a server that first answers with these statuses, and no body."""
    statuses = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status = statuses.pop(0) if statuses else 200
            body = b"content" * (status == 200)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        options = {"anon": True, "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        files = open_files("s3://bucket/reg", options | {"config_kwargs": {"retries": {"total_max_attempts": 1}}})
        files.retry_waits = (0, 0)
        yield files, statuses
        server.shutdown()


def test_a_request_is_repeated_by_its_status(proxy):
    files, statuses = proxy
    for status in (429, 500, 502, 503, 504):
        statuses[:] = [status] * 2
        assert (files.read("file"), statuses) == (b"content", []), status
    statuses[:] = [403] * 9
    with pytest.raises(RegistryError, match="Could not read"):
        files.read("file")
    assert len(statuses) >= 7


def test_no_file_system_keeps_a_listing():
    class Caching(fsspec.AbstractFileSystem):
        protocol = "caching"

        def ls(self, path, detail=False):
            if (known := self.dircache.get(path)) is None:
                known = self.dircache[path] = list(names)
            return known

    fsspec.register_implementation("caching", Caching, clobber=True)
    files, names = open_files("caching://reg"), ["reg/a"]
    assert files.list("") == ["a"]
    names.append("reg/b")
    assert files.list("") == ["a", "b"]


def test_a_file_system_without_hard_links_is_refused_by_that_name(monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", link)
    with pytest.raises(RegistryError, match=r"no hard links.*another file system") as caught:
        Registry("reg")
    assert "again" not in str(caught.value)
    assert os.listdir("reg") == []


@pytest.mark.parametrize(("answer", "calls"), [(0, ["full"]), (errno.ENOTSUP, ["full", "plain"]), (errno.EIO, None)])
def test_the_full_sync_is_used_where_there_is_one(monkeypatch, answer, calls):
    made = []

    def full_sync(descriptor, command):
        made.append("full" if command == 51 else command)
        if answer:
            raise OSError(answer, os.strerror(answer))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda descriptor: made.append("plain"))
    if calls:
        open_files(".").replace("file", b"x")
        assert made == calls
    else:
        with pytest.raises(RegistryError, match="Input/output"):
            open_files(".").replace("file", b"x")


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")
def test_the_names_of_new_files_are_on_disk_before_the_commit_that_names_them(reg, monkeypatch):
    events, fsync, link = [], os.fsync, os.link

    def noting_fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            events.append(os.path.relpath(os.readlink(f"/proc/self/fd/{descriptor}"), "reg"))
        fsync(descriptor)

    def noting_link(draft, target):
        if Path(target).parent.name == "log":
            events.append("commit")
        link(draft, target)

    monkeypatch.setattr(os, "fsync", noting_fsync)
    monkeypatch.setattr(os, "link", noting_link)
    reg.map(abs, [3, 1, 2])
    assert set(events[: events.index("commit")]) == {".", "jobs", "jobs/0", "objects"}
    assert events[events.index("commit") :] == ["commit", "log"]
