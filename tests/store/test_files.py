"""One contract for the POSIX and S3 stores."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from registry import RegistryError
from registry.store.buffer import Buffer
from registry.store.storage.locations import open_files


@pytest.fixture(params=["posix", pytest.param("s3", marks=pytest.mark.clusters)])
def files(request, tmp_path):
    if request.param == "posix":
        return open_files(tmp_path)
    return open_files(f"{request.getfixturevalue('s3').env['TB_S3_URL']}/{tmp_path.name}")


def test_create_has_one_winner_whose_content_stays(files):
    with ThreadPoolExecutor(6) as pool:
        for round_ in range(10):
            wins = list(pool.map(files.create, [f"a/{round_}"] * 6, [b"%d" % writer for writer in range(6)]))
            assert wins.count(True) == 1
            assert files.read(f"a/{round_}") == b"%d" % wins.index(True)
    assert sorted(files.list("a")) == list("0123456789")


def test_a_create_that_is_repeated_recognises_itself(files):
    assert [files.create("claim", data) for data in (b"mine", b"mine", b"theirs")] == [True, True, False]


def test_absence(files):
    assert (files.list("nowhere"), list(files.walk("nowhere"))) == ([], [])
    files.delete("nothing")
    for read in (files.read, files.size):
        with pytest.raises(FileNotFoundError):
            read("nothing")


def test_another_writers_file_is_seen_after_a_listing(files):
    files.replace("a/1", b"x")
    assert files.list("a") == ["1"]
    open_files(files.url).replace("a/2", b"yy")
    assert [(entry.path, entry.size) for entry in sorted(files.walk())] == [("a/1", 1), ("a/2", 2)]


def test_a_write_that_fails_leaves_the_old_file(files):
    def blocks():
        yield b"new"
        raise KeyboardInterrupt

    files.replace("file", b"old")
    with pytest.raises(KeyboardInterrupt):
        files.receive("file", blocks(), atomic=True)
    assert (files.list(""), files.read("file")) == (["file"], b"old")


def test_a_large_file_comes_back_whole_and_is_checked(files):
    blocks = [bytes([number]) * (7 << 20) for number in range(6)]
    ref = files.receive("large", blocks)
    assert b"".join(files.checked_blocks(ref)) == b"".join(blocks)
    with pytest.raises(RegistryError, match="checksum"):
        files.check(ref | {"crc32": ref["crc32"] ^ 1})


def test_a_reader_follows_a_buffer(files):
    written = read = Buffer("chunks/0.0.buffer")
    for job_id in range(3):
        written = written.append(files, None, b"records", job_id)
        read = read.caught_up(files)
        assert read == written == Buffer(written.path).caught_up(files)
    assert list(read.called) == [0, 1, 2]


def test_a_brief_outage_of_s3_is_waited_out(s3, tmp_path):
    files = open_files(f"{s3.env['TB_S3_URL']}/{tmp_path.name}", {"config_kwargs": {"retries": {"max_attempts": 1}}})
    files.replace("file", b"here")
    s3.run("stop")
    restart = threading.Timer(8, s3.run, ["start"])
    restart.start()
    try:
        assert files.read("file") == b"here"
    finally:
        restart.join()
