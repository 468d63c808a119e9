import shutil
from pathlib import Path

from registry import Registry


def read_input(n):
    return Path("input.txt").read_text()


def test_jobs_run_in_the_copy_of_their_folder_if_it_came_with_the_registry(tmp_path, monkeypatch):
    original = tmp_path / "original"
    original.mkdir()
    (original / "input.txt").write_text("original")
    monkeypatch.chdir(original)
    Registry("runs/a").map(read_input, [1])
    monkeypatch.chdir(tmp_path)
    shutil.copytree(original, "copy")
    Path("copy/input.txt").write_text("copy")
    shutil.copytree(original / "runs/a", "backups/monday/a")

    assert list(Registry("copy/runs/a").submit(workers=1).results()) == ["copy"]
    assert list(Registry("backups/monday/a").submit(workers=1).results()) == ["original"]
