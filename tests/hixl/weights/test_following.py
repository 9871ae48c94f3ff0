"""Readers that follow a trainer: which version each gets, and what the trainer learns of them."""

import os
import socket
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

import hixl
import kvpool
from hixl.base import locks
from hixl.base.units import MiB
from hixl.weights import Publisher, attach, holders, search
from tests.support import caught


@pytest.fixture
def on_host(monkeypatch):
    """In its block, this process sees only that host's offers."""

    monkeypatch.setattr(holders, "_ANSWER_S", 60)

    @contextmanager
    def enter(host):
        with monkeypatch.context() as patch:
            patch.setattr(holders, "_prefix", lambda: f"hixl-weights/{host}/")
            yield

    return enter


@pytest.fixture
def address(monkeypatch):
    """Publishers can listen on it one after another, and no other test is given its port."""
    monkeypatch.setattr(search, "_MIN_REMOTE_TIMEOUT_S", 60)
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def listening(name, address):
    with Publisher(name, listen=address) as started:
        yield started


def publish_next(publisher):
    publisher.publish({"a": np.full(MiB, publisher.version + 1, "u1")})


def version_of(weights):
    assert (weights["a"] == weights.version).all()
    return weights.version


def test_a_closed_publisher_has_freed_its_name_and_its_port(name, listening, monkeypatch):
    in_background, is_interrupting = [], locks.is_interrupting
    monkeypatch.setattr(locks, "is_interrupting", lambda: in_background.append(is_interrupting()))
    listening.close()
    assert in_background and not any(in_background)
    Publisher(name, listen=listening.address).close()


def test_a_pull_after_a_failed_one_fills_its_own_memory(name, listening, on_host):
    publish_next(listening)
    with on_host("engine"), pytest.raises(ZeroDivisionError) as keeps_the_first_copy:
        attach(name, source=listening.address, on_progress=lambda *_: 1 / 0)
    with on_host("engine"):
        assert version_of(attach(name, source=listening.address)) == 1 and keeps_the_first_copy


def test_a_reader_finishes_the_pull_that_another_on_its_host_has_begun(name, listening, on_host):
    def pause(done_bytes, total_bytes):
        if listening.version == 2 and not done_bytes:
            assert attach(name, timeout_s=0).version == 1  # without a source, it cannot pull
            meanwhile.append(second.newer())

    publish_next(listening)
    with on_host("engine"):
        first = attach(name, source=listening.address, on_progress=pause)
        second, meanwhile = attach(name, source=listening.address), []
    publish_next(listening)
    with on_host("engine"):
        first = first.newer()
    assert version_of(first) == version_of(meanwhile[0]) == 2
    assert os.path.sameopenfile(*(x._held.hold._copy.fd for x in (first, meanwhile[0])))


def test_a_pull_reuses_only_memory_that_nothing_uses(name, listening, on_host):
    def inode(weights):
        return os.fstat(weights._held.hold._copy.fd).st_ino

    publish_next(listening)
    with on_host("engine"):
        weights = attach(name, source=listening.address, reuse_memory=True)
    kept, inodes = weights["a"], []
    for version in range(2, 7):
        publish_next(listening)
        with on_host("engine"):
            weights = weights.wait_for_newer()
        inodes.append(inode(weights))
        assert version_of(weights) == version
    assert (kept == 1).all() and inodes == (inodes[:2] * 3)[:5]


def test_all_ranks_get_the_version_that_the_first_has_got(name, listening, on_host):
    source = listening.address
    publish_next(listening), publish_next(listening)
    with on_host("a"):
        held = [attach(name, source=source)]
    held.append(attach(name))
    publish_next(listening)
    assert [version_of(attach(name, version=n)) for n in (2, np.int64(3))] == [2, 3]
    with on_host("b"):
        assert version_of(attach(name, source=source, version=2)) == 2
    publish_next(listening), publish_next(listening)
    with on_host("a"):
        assert version_of(attach(name, source=source, version=2)) == 2
    for options in ({}, {"source": source}):
        error = caught(attach, name, version=1, **options)
        assert type(error) is hixl.StaleHandleError and "the latest version is 5" in str(error)
        error = caught(attach, name, version=6, timeout_s=0, **options)
        assert type(error) is hixl.WaitTimeoutError and "no version 6 of" in str(error)
    assert "must be an integer" in str(caught(attach, name, version="5"))


@pytest.mark.parametrize("is_remote", [False, True])
def test_the_publisher_wakes_a_waiting_reader(name, listening, monkeypatch, is_remote):
    def publish_and_wait(self, timeout_s):
        threads.append(threading.Thread(target=publish_next, args=[listening]))
        threads[-1].start()
        since = time.monotonic()
        assert wait(self, 100) and time.monotonic() < since + 100
        return True

    wait, threads = search._Search.wait_for_publisher, []
    monkeypatch.setattr(search._Search, "wait_for_publisher", publish_and_wait)
    publish_next(listening)
    weights = attach(name, source=listening.address if is_remote else None)
    assert version_of(weights.wait_for_newer()) == 2
    threads.pop().join()
    assert not threads


def test_a_refusal_ends_the_wait_of_those_who_need_that_reader(name, publisher):
    publish_next(publisher)
    publisher.wait_for_readers(2, version=publisher.version - 1)
    (old := attach(name)).acknowledge("b")
    publish_next(publisher)
    assert (new := old.newer()).acknowledge("a") and new.refuse("b", "it lacks 'lm_head'")
    for readers in (2, ["a", "b"]):
        error = caught(publisher.wait_for_readers, readers)
        assert type(error) is hixl.MismatchError
        assert str(error).endswith("'b' has refused version 2: it lacks 'lm_head'")
    publisher.wait_for_readers(["a"], version=np.int64(2)), publisher.wait_for_readers(1)
    assert publisher.readers() == {"a": 2, "b": 1}
    publish_next(publisher)
    assert type(caught(publisher.wait_for_readers, ["b"], timeout_s=0)) is hixl.WaitTimeoutError


def test_more_readers_than_one_message_holds_are_listed(name, publisher):
    publish_next(publisher)
    weights, readers = attach(name), [f"{n:\N{GRINNING FACE}<256}" for n in range(200)]
    assert all(weights.acknowledge(reader) for reader in readers)
    assert all(weights.refuse(reader, "\N{GRINNING FACE}" * 5000) for reader in readers[:40])
    assert publisher.readers() == dict.fromkeys(readers, 1)
    publisher.wait_for_readers(readers, timeout_s=0)


@pytest.mark.parametrize(("before", "after"), [(7, 7), (57, 1)])
def test_kv_of_an_earlier_publishers_weights_is_removed(name, address, on_host, before, after):
    with kvpool.Pool(MiB) as running, kvpool.connect(running.address) as pool:
        with Publisher(name, listen=address) as first:
            first.publish({"a": np.ones(1)}, version=before)
            with on_host("engine"):
                old = attach(name, source=address)
        with Publisher(name, listen=address, pool=pool) as second:
            second.publish({"a": np.zeros(1)}, version=after)
            pool.put(["old"], [np.ones(1)], version=old.version)
            with on_host("engine"):
                (new := old.wait_for_newer()).acknowledge("engine")
            second.wait_for_readers(1)
            pool.put(["new"], [np.ones(1)], version=new.version)
            second.wait_for_readers(1)
            assert list(pool.contains(["old", "new"])) == [False, True] and new.stamp > old.stamp
