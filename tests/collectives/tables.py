"""Tables that make one choice at every size, so that small tests reach every implementation."""

from collectives.runtime import tuning
from collectives.runtime.tuning import Choice
from hixl._native import NUM_SIZE_CLASSES

LENDING = Choice("bandwidth", lends_device=True, lends_ordinary=True, past_cache=False)
RELAYING = Choice("latency", lends_device=False, lends_ordinary=False, past_cache=True)


def always(choice):
    return {name: [choice] * NUM_SIZE_CLASSES for name in tuning.OPERATIONS}


def use(comm, choice):
    comm._core.use_table(tuning.to_native(always(choice)))
    return comm
