"""Python may raise KeyboardInterrupt after any call, even one that has just taken a lock."""

import itertools
import sys

import hixl


def interrupted(position, action):
    """Whether `action` was cut short, as by Ctrl-C after the built-in call at that `position`."""
    returns = itertools.count()

    def strike(frame, event, argument):
        is_heeded = frame.f_code.co_name != "__del__"
        if event == "c_return" and is_heeded and next(returns) == position:
            raise KeyboardInterrupt

    try:
        sys.setprofile(strike)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_the_engine_serves_on_wherever_closing_a_peer_is_cut_short():
    with hixl.Engine(timeout_s=20) as engine, hixl.Engine() as other:
        for position in itertools.count():
            peer = engine.connect(other.descriptor)
            if not interrupted(position, peer.close):
                break
            peer.close()
        assert position > 3
