"""Collective and point-to-point communication among the ranks of a job."""

from collectives.communicator import Communicator
from collectives.operations import Recv, Send
from collectives.work import Work
from collectives.world import init

__all__ = ["Communicator", "Recv", "Send", "Work", "init"]
