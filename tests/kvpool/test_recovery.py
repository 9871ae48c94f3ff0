"""What a lost worker means for the published weights, and for the requests beside the cause."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

import hixl
from hixl.weights import Publisher
from kvpool.serving import Cluster, Router, Worker
from kvpool.serving.toy import Toy
from kvpool.serving.updates import WeightUpdates
from tests.kvpool.models import FATAL, generate, in_threads, prompt
from tests.support import caught, eventually


@pytest.mark.slow
def test_a_restarted_worker_has_the_latest_weights_after_their_publisher_has_ended(tmp_path):
    name = str(tmp_path)[-50:]
    with Publisher(name) as publisher:
        publisher.publish(Toy(seed=1).weights())
        with Cluster("toy", both=1, weights=name, restart=True, pool_bytes=0) as cluster:
            publisher.close()
            os.kill(cluster.router.workers()[0].pid, signal.SIGKILL)
            assert cluster.router.submit(prompt(0), 5).result() == generate(prompt(0), 5, seed=1)


@pytest.mark.slow
def test_a_worker_that_lacks_the_published_weights_is_refused(tmp_path, monkeypatch):
    name = str(tmp_path)[-50:]
    with Publisher(name) as publisher:
        publisher.publish(Toy(seed=1).weights())
        with in_threads({"both": Toy()}, 0, weights=name) as router:
            monkeypatch.setattr("kvpool.serving.worker._WEIGHTS_TIMEOUT_S", 0.1)
            for weights, cause in ((None, "or none does"), (f"{name}?", "has no version of")):
                worker = Worker(Toy(), weights=weights, cache_bytes=1 << 22)
                error = caught(worker.run, router.descriptor)
                assert isinstance(error, hixl.UsageError) and cause in str(error)


@pytest.mark.slow
def test_a_worker_holds_and_loads_only_the_newest_of_the_versions_published_in_a_step(tmp_path):
    name, model, loaded = str(tmp_path)[-50:], Toy(), []
    model.load_weights = lambda weights: loaded.append(weights.version)
    with Publisher(name) as publisher, closing(WeightUpdates(model, name, "it")) as updates:
        updates.wake = (seen := threading.Semaphore(0)).release
        for _ in range(3):
            publisher.publish(model.weights())
            assert seen.acquire(timeout=20)
        updates.apply()
        publisher.wait_for_readers(["it"], timeout_s=20)
    assert loaded == [3]


@pytest.mark.slow
def test_a_request_that_ends_its_workers_fails_alone():
    class Ending(Toy):
        def forward(self, cache, steps, on_layer):
            if any(step.tokens[0] == FATAL and not step.start for step in steps):
                raise SystemExit  # it ends `Worker.run`
            return super().forward(cache, steps, on_layer)

    def restart_workers():
        for name in map(str, itertools.count()):
            with suppress(SystemExit):
                Worker(Ending(), name=name, cache_bytes=1 << 22).run(router.descriptor)
                break

    with ThreadPoolExecutor() as threads, Router() as router:
        threads.submit(restart_workers)
        eventually(router.workers)
        router.pause()
        prompts = [prompt(0), [FATAL] * 9, prompt(1)]
        before, fatal, after = (router.submit(each, 20) for each in prompts)
        router.resume()
        assert isinstance(caught(fatal.result), hixl.PeerLostError)
        assert [before.result(), after.result()] == [generate(prompt(n), 20) for n in (0, 1)]
