"""Collective and point-to-point communication among the ranks of a job."""

from collectives.api.batch import Recv, Send
from collectives.api.communicator import Communicator
from collectives.api.world import init
from collectives.moe.parallel import ExpertParallel
from collectives.moe.routed import Routed
from collectives.moe.stats import ExpertStats

__all__ = [
    "Communicator",
    "ExpertParallel",
    "ExpertStats",
    "Recv",
    "Routed",
    "Send",
    "init",
]
