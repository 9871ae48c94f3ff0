"""Python may run a signal handler after any call, even one that has just taken a lock."""

import array
import faulthandler
import gc
import itertools
import logging
import random
import sys
import threading
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import collectives
import hixl
from launcher import spawn
from tests.assumptions.closing import CASES


def ctrl_c():
    raise KeyboardInterrupt


def interrupted(position, action, handler=ctrl_c):
    """Run `handler` at call or return number `position` of `action`. Returns whether it ran."""
    returns = itertools.count()

    def on_event(frame, event, argument):
        may_handle = event in ("call", "return", "c_return") and frame.f_code.co_name != "__del__"
        if may_handle and next(returns) == position:
            handler()

    gc.disable()  # a finalizer that the collector calls would swallow the interrupt
    try:
        sys.setprofile(on_event)
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
        gc.enable()
    return next(returns) > position


def test_the_engine_keeps_serving_wherever_closing_a_peer_is_interrupted():
    with hixl.Engine(timeout_s=20) as engine, hixl.Engine() as other:
        for position in itertools.count():
            peer = engine.connect(other.descriptor)
            if not interrupted(position, peer.close):
                break
            peer.close()
        assert position > 3


def test_a_communicator_closes_wherever_the_start_of_a_receive_is_interrupted():
    def rank():
        world = collectives.init()
        for position in itertools.count():
            with world.subgroup([0]) as comm:
                was_interrupted = interrupted(
                    position, partial(comm.nonblocking.recv, np.ones(1), 0)
                )
                comm.abort()
            if not was_interrupted:
                break
        return position

    assert spawn(rank, 1, timeout_s=60)[0] > 10


def test_a_handler_that_sends_never_repeats_or_loses_a_message():
    def rank():
        comm, sent = collectives.init(), {0: [], 1: []}

        def send(tag, value):
            comm.send(array.array("q", [value]), 0, tag)  # its conversion runs Python code
            sent[tag].append(value)

        position = 0
        while interrupted(position, partial(send, 0, position), partial(send, 1, position)):
            position += 1
        for tag, values in sent.items():
            send(tag, -1)
            assert [comm.recv(np.array(0), 0, tag) for _ in values] == values
        return position

    assert spawn(rank, 1, timeout_s=60)[0] > 10


def test_a_handler_may_close_a_communicator_at_any_point_of_a_send():
    def rank():
        world = collectives.init()

        def send(comm):
            with suppress(hixl.AbortedError):
                comm.send(bytearray(8), 0)

        def close(comm):
            comm.abort()  # otherwise close would wait 5 s for the receive
            comm.close()

        for position in itertools.count():
            with world.subgroup([0]) as comm:
                pending = comm.nonblocking.recv(np.ones(1), 0, tag=1)
                was_interrupted = interrupted(position, partial(send, comm), partial(close, comm))
                comm.abort()
            assert isinstance(pending.error(), hixl.AbortedError)
            if not was_interrupted:
                break
        return position

    assert spawn(rank, 1, timeout_s=60)[0] > 10


def close_in_handler(name, position, exits):
    """Interrupt a case's calls and, unless the handler `exits`, its `close`.

    Returns whether `position` was reached.
    """
    with CASES[name]() as (calls, close):

        def action():
            with suppress(hixl.HixlError):
                calls()
            if not exits:
                close()

        def handler():
            close()
            # An exception inside `threading.Condition` leaves its lock in any state.
            if exits and sys._getframe(2).f_globals is not vars(threading):
                ctrl_c()

        was_interrupted = interrupted(position, action, handler)
        for thread in threading.enumerate():
            if thread.name == "hixl-close" and thread.is_alive():  # or the reactor is starting it
                thread.join()
        close()
    return was_interrupted


def close_throughout(names, num_points):
    """Close at points that get farther apart, so that a long call needs few more of them."""
    logging.disable(logging.ERROR)
    for name, exits in itertools.product(names, (False, True)):
        rng, position, num_closes = random.Random(name), 0, 0
        faulthandler.dump_traceback_later(60, exit=True)
        while close_in_handler(name, position, exits):
            faulthandler.dump_traceback_later(60, exit=True)
            position += 1 + int(rng.uniform(0, 10 / num_points) * position)
            num_closes += 1
        assert num_closes, name


def test_a_handler_may_close_an_object_during_its_calls():
    names = ["publisher local", "written engine", "stream", "communicator close", "courier lease"]
    spawn(close_throughout, 1, args=(names, 8))


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", CASES)
def test_a_handler_may_close_any_object_during_its_calls(name):
    spawn(close_throughout, 1, args=([name], 5 if name == "cluster" else 100))
