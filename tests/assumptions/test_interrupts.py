"""Python may raise KeyboardInterrupt after any call, even one that has just taken a lock."""

import gc
import itertools
import sys
from functools import partial

import numpy as np

import collectives
import hixl
from launcher import spawn


def interrupted(position, action):
    """Whether `action` was cut short, as by Ctrl-C after the built-in call at that `position`."""
    returns = itertools.count()

    def strike(frame, event, argument):
        if event == "c_return" and frame.f_code.co_name != "__del__" and next(returns) == position:
            raise KeyboardInterrupt

    gc.disable()  # a finalizer that the collector calls would swallow the interrupt
    try:
        sys.setprofile(strike)
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
        gc.enable()
    return next(returns) > position


def test_the_engine_serves_on_wherever_closing_a_peer_is_cut_short():
    with hixl.Engine(timeout_s=20) as engine, hixl.Engine() as other:
        for position in itertools.count():
            peer = engine.connect(other.descriptor)
            if not interrupted(position, peer.close):
                break
            peer.close()
        assert position > 3


def test_a_communicator_closes_wherever_the_start_of_a_receive_is_cut_short():
    def rank():
        world = collectives.init()
        for position in itertools.count():
            with world.subgroup([0]) as comm:
                was_cut = interrupted(position, partial(comm.nonblocking.recv, np.ones(1), 0))
                comm.abort()
            if not was_cut:
                break
        return position

    assert spawn(rank, 1, timeout_s=60)[0] > 10
