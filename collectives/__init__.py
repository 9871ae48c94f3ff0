"""Collective and point-to-point communication among the ranks of a job."""

from collectives.communicator import Communicator
from collectives.moe.parallel import ExpertParallel
from collectives.moe.routed import Routed
from collectives.moe.stats import ExpertStats
from collectives.operations import Recv, Send
from collectives.world import init

__all__ = [
    "Communicator",
    "ExpertParallel",
    "ExpertStats",
    "Recv",
    "Routed",
    "Send",
    "init",
]
