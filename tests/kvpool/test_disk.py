import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import hixl
from hixl.base.units import KiB, MiB
from kvpool import HEAD_MAJOR, MLA, TOKEN_MAJOR, CacheSpec, Pool, connect, prefix_keys
from tests.kvpool.kv import load, scattered
from tests.kvpool.test_pool import get, put
from tests.support import caught, needs

KEYS = [f"key {number}" for number in range(20)]


def files(folder):
    return sorted(folder.glob("*/*"))


def test_values_that_leave_memory_come_back_from_a_bounded_disk(tmp_path):
    with Pool(4 * KiB, disk=tmp_path / "d", disk_bytes=15 * 4 * KiB) as pool:
        client = connect(pool.address)
        assert all(put(client, [key])[0] for key in KEYS)
        assert [get(client, [key])[0] for key in KEYS] == [False] * 5 + [True] * 15
        assert client.lookup(KEYS[5:]) == 15 == len(files(tmp_path / "d"))
        assert client.stats()["disk_hits"] >= 11 and client.remove(KEYS[5:6]) == [True]
        assert client.invalidate("") == 14 and not files(tmp_path / "d")


def test_every_committed_value_survives_sigkill(tmp_path, start_process):
    options = {"disk": str(tmp_path / "d"), "disk_bytes": 1 << 30}
    committed = []
    for turn in range(3):
        server = start_process()
        client = connect(server(f"(pool := kvpool.Pool(1 << 20, **{options})).address"))
        assert all(get(client, [key], 100_000)[0] for key in committed)
        committed.append(f"key {len(committed)}")
        assert put(client, committed[-1:], 100_000) == [True]
        threading.Timer(0.03 + 0.01 * turn, os.kill, [server.pid, signal.SIGKILL]).start()
        while put(client, [key := f"key {len(committed)}"], 100_000)[0]:
            committed.append(key)
        server.wait()
    with Pool(MiB, **options) as pool:
        assert all(get(connect(pool.address), [key], 100_000)[0] for key in committed)
    assert not list((tmp_path / "d").glob("*/draft*"))


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("while_running", [False, True])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path, _: flip(path, 0),
        lambda path, _: flip(path, -1),
        lambda path, _: os.truncate(path, 500),
        lambda path, _: os.truncate(path, 0),
        lambda path, _: path.unlink(),
        lambda path, other: shutil.copy(other, path),
    ],
)
def test_a_damaged_value_is_a_miss_and_can_be_put_again(tmp_path, damage, while_running):
    options, keys = {"disk": tmp_path / "d", "disk_bytes": MiB}, KEYS[:2]
    pool = Pool(KiB, address=str(os.getpid()), **options)
    client = connect(pool.address)
    put(client, keys[:1])
    (damaged,) = files(tmp_path / "d")
    put(client, keys[1:])
    damage(damaged, next(path for path in files(tmp_path / "d") if path != damaged))
    if not while_running:
        pool.close()
        pool = Pool(KiB, address=pool.address, **options)
    with pool:
        assert [get(client, [key])[0] for key in keys] == [False, True]
        assert put(client, keys[:1]) == get(client, keys[1:]) == get(client, keys[:1]) == [True]


@pytest.mark.parametrize("nbytes", [32 * KiB - 4, 2 * MiB - 2, 2 * MiB, 4 * MiB + 12345])
def test_files_that_are_not_cached_are_read_whole_and_checked(tmp_path, nbytes):
    options, keys = {"disk": tmp_path / "d", "disk_bytes": 32 * MiB}, KEYS[:3]
    with Pool(16 * MiB, **options) as pool:
        put(connect(pool.address), keys, nbytes)
    with Pool(16 * MiB, **options) as pool:
        flipped, short, _ = files(tmp_path / "d")
        flip(flipped, -1), os.truncate(short, nbytes)
        for path in files(tmp_path / "d"):
            with path.open("rb") as file:
                os.fdatasync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert sum(get(connect(pool.address), keys, nbytes)) == 1 == len(files(tmp_path / "d"))


def test_a_full_disk_evicts_but_not_for_a_value_that_cannot_fit(tmp_path, start_process):
    isolated = ["unshare", "--mount", "--map-root-user"]
    needs(
        subprocess.run([*isolated, "true"]).returncode == 0, "a small disk needs a mount namespace"
    )
    (folder := tmp_path / "d").mkdir()
    server = start_process(*isolated)
    server.run(f"""
        import io, logging
        logging.basicConfig(stream=(log := io.StringIO()))
        assert os.system("mount -t tmpfs -o size=32k none {folder}") == 0
        from tests.kvpool.test_pool import get, put
        start = lambda: kvpool.Pool(1 << 20, disk={str(folder)!r}, disk_bytes=1 << 30)
        client = kvpool.connect((pool := start()).address)
    """)
    assert server(f"[put(client, [key])[0] for key in {KEYS}]") == [True] * 20
    assert server("put(client, ['big'], 40_000) + get(client, ['big'], 40_000)") == [True] * 2
    (warning,) = server("log.getvalue()").splitlines()
    stats = server("client.stats()")
    assert "No space left" in warning and stats["disk_used_bytes"] == 7 * 4096
    server.run("pool.close(); pool = start()")
    assert server(f"get(kvpool.connect(pool.address), {KEYS})") == [False] * 13 + [True] * 7


def test_a_full_disk_is_not_emptied_if_deleting_frees_nothing(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with Pool(MiB, disk=tmp_path / "d", disk_bytes=MiB) as pool:
        put(client := connect(pool.address), KEYS)
        monkeypatch.setattr(os, "replace", refuse)
        assert put(client, list("abcd")) == [True] * 4 and pool.stats()["disk_values"] == 12


@pytest.mark.parametrize("then", ["put", "close"])
def test_a_shortage_of_descriptors_loses_nothing(tmp_path, start_process, then):
    options = {"disk": str(tmp_path / "d"), "disk_bytes": MiB}
    server = start_process()
    client = connect(server(f"(pool := kvpool.Pool(4096, **{options})).address"))
    assert all(put(client, [key])[0] for key in KEYS[:10])
    server.run("""
        import resource
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    """)
    assert get(client, KEYS[:2]) == [False] * 2 and put(client, KEYS[10:12]) == [True] * 2
    server.run("resource.setrlimit(resource.RLIMIT_NOFILE, limits)")
    put(client, ["later"]) if then == "put" else server.run("pool.close()")
    server.kill(), server.wait()
    with Pool(MiB, **options) as pool:
        assert get(connect(pool.address), KEYS[:12]) == [True] * 12


def test_a_folder_that_is_not_free_for_this_pool_is_refused_untouched(tmp_path):
    def start(name):
        return Pool(MiB, disk=tmp_path / name, disk_bytes=MiB)

    for name, file, text in (("mine", "notes", "x"), ("later", "format", "hixl-pool-disk 2\n")):
        (tmp_path / name).mkdir()
        (tmp_path / name / file).write_text(text)
    with start("used"):
        causes = {
            "used": "another pool",
            "mine": "not empty",
            "later": "disk 2",
            "mine/notes": "cannot keep",
        }
        for name, cause in causes.items():
            error = caught(start, name)
            assert isinstance(error, hixl.UsageError) and cause in str(error)
    assert os.listdir(tmp_path / "mine") == ["notes"]
    start("used").close()


def test_a_folder_of_format_1_opens_whole(tmp_path):
    shutil.copytree(Path(__file__).with_name("fixtures") / "disk-1", tmp_path / "d")
    with Pool(MiB, disk=tmp_path / "d", disk_bytes=MiB) as pool:
        client = connect(pool.address)
        assert get(client, ["first", "second", "third"], 100) == [True] * 3
        assert client.invalidate("step 7") == 2 and client.lookup(["third"]) == 1


@pytest.mark.parametrize("axes", [TOKEN_MAJOR, HEAD_MAJOR, MLA])
def test_blocks_that_were_stored_in_format_1_are_found_and_mean_the_same(axes, tmp_path):
    """The folder holds two blocks of each layout, whose values count up from 0."""
    shutil.copytree(Path(__file__).with_name("fixtures") / "blocks-1", tmp_path / "d")
    spec = CacheSpec(2, 1 if axes == MLA else 2, 2, "int16", block_size=3, axes=axes, model="m")
    cache, blocks = scattered(spec, 6)
    with Pool(MiB, disk=tmp_path / "d", disk_bytes=MiB) as pool:
        keys = prefix_keys(range(6), spec, weight_version=7)
        assert connect(pool.address).get_blocks(keys, cache, blocks) == 2
    values = load(cache, blocks, 6).ravel().tolist()
    assert values == list(range(len(values)))


def test_a_put_restores_what_only_the_disk_has_evicted(tmp_path):
    options = {"disk": tmp_path / "d", "disk_bytes": 4 * KiB}
    with Pool(MiB, **options) as pool:
        assert [put(connect(pool.address), [key]) for key in "aba"] == [[True]] * 3
    with Pool(MiB, **options) as pool:
        assert get(connect(pool.address), ["a", "b"]) == [True, False]


def test_no_name_of_a_value_is_interned(tmp_path, monkeypatch):
    """Python 3.12 keeps an interned string forever, and `pathlib` interns every part of a path."""
    with Pool(4 * KiB, disk=tmp_path / "d", disk_bytes=15 * 4 * KiB) as pool:
        client, interned = connect(pool.address), []
        put(client, ["first"])  # the first put checks the host's memory, which uses pathlib
        monkeypatch.setattr(sys, "intern", lambda text: interned.append(text) or text)
        assert all(put(client, [key])[0] for key in KEYS) and get(client, KEYS[5:6]) == [True]
        texts = set(interned)  # other threads may use pathlib
        assert not texts & {path.name for path in files(tmp_path / "d")}
