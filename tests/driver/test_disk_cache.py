import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from jax_keel import __main__
from jax_keel.driver import disk_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_KEEL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_found_by_each_of_its_keys_and_stored_once(folder):
    disk_cache.write(["a", "b"], b"payload")
    assert [disk_cache.read(key) for key in "abc"] == [b"payload", b"payload", None]
    assert disk_cache.used_bytes() == 4096


def test_the_default_folder_is_in_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_KEEL_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk_cache.folder() == str(tmp_path / "jax-keel")


def test_a_relative_xdg_cache_home_is_ignored(monkeypatch):
    monkeypatch.delenv("JAX_KEEL_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "relative/cache")
    assert disk_cache.folder() == os.path.expanduser("~/.cache/jax-keel")


def test_a_folder_that_cannot_be_read_back_is_reported(folder, monkeypatch):
    assert "MiB" in __main__._cache() and not list(folder.iterdir())
    with monkeypatch.context() as patch:
        # As on a mount that gives all files to one user.
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert "is of no use, since a file written there has owner" in __main__._cache()
    assert not list(folder.iterdir())
    folder.rmdir()
    folder.touch()
    assert "nothing can be written there" in __main__._cache()
    monkeypatch.setenv("JAX_KEEL_CACHE_DIR", os.devnull)
    assert __main__._cache() == "turned off"


def test_entries_are_private(folder):
    disk_cache.write(["a"], b"payload")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_every_truncation_and_every_changed_byte_is_a_miss(folder):
    disk_cache.write(["a"], b"payload")
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    for position in range(len(whole)):
        for damaged in (whole[:position], whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]):
            path.write_bytes(damaged)
            assert disk_cache.read("a") is None
    disk_cache.write(["a"], b"payload")
    assert disk_cache.read("a") == b"payload"


def test_an_entry_under_another_name_is_a_miss(folder):
    disk_cache.write(["a"], b"payload")
    (folder / "a.keel").rename(folder / "b.keel")
    assert disk_cache.read("b") is None


def test_an_entry_that_others_could_have_written_is_a_miss(folder, monkeypatch):
    disk_cache.write(["a"], b"payload")
    disk_cache.write(["b"], b"payload")
    (folder / "a.keel").chmod(0o666)
    assert disk_cache.read("a") is None
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert disk_cache.read("b") is None


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_what_is_not_a_file_is_a_miss(folder, make):
    folder.mkdir()
    make(folder / "a.keel")
    assert disk_cache.read("a") is None
    disk_cache.write(["a"], b"payload")
    assert [path.name for path in folder.iterdir()] == ["a.keel"]


def test_a_folder_that_cannot_be_written_stores_nothing(folder):
    folder.write_text("a file is in the way")
    disk_cache.write(["a"], b"payload")
    assert disk_cache.read("a") is None


def test_readers_see_whole_entries_while_others_write(folder):
    payloads = [bytes([number]) * 50_000 for number in range(4)]
    disk_cache.write(["a"], payloads[0])

    def use(payload):
        disk_cache.write(["a", "b"], payload)
        return disk_cache.read("a")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(use, payloads * 25)) <= set(payloads)


def test_trimming_evicts_what_was_used_longest_ago_and_no_foreign_file(folder, monkeypatch):
    for number in range(20):
        disk_cache.write([f"k{number}", f"alias{number}"], b"x")
        os.utime(folder / f"k{number}.keel", (number, number))
    (folder / "notes.txt").write_bytes(bytes(1 << 20))
    disk_cache.read("alias0")
    monkeypatch.setattr(disk_cache, "CAPACITY_BYTES", 16 * 4096)
    disk_cache.trim(str(folder))
    assert [number for number in range(20) if disk_cache.read(f"k{number}")] == [0, *range(7, 20)]
    assert len(list(folder.iterdir())) == 2 * 14 + 1


def test_writing_keeps_the_folder_near_its_capacity(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "CAPACITY_BYTES", 64 * 4096)
    monkeypatch.setattr(disk_cache.threading.Thread, "start", lambda thread: thread.run())
    for number in range(400):
        disk_cache.write([f"k{number}"], b"x")
    assert 50 * 4096 <= disk_cache.used_bytes() <= 80 * 4096
