"""Where there is no /proc, as on macOS, `ps` tells about processes."""

import os
import subprocess

from registry.base import process


def test_a_process_is_known_from_a_later_one_and_from_none(monkeypatch):
    monkeypatch.setattr(process, "_has_proc", lambda: False)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        identity = process.identify() | {"pid": child.pid, "birth": process.birth(child.pid)}
        assert identity["birth"] and not process.is_gone(identity)
        assert process.is_gone(identity | {"birth": "earlier"})
    assert process.is_gone(identity)
    assert process.memory(os.getpid())[0] > 1 << 20
