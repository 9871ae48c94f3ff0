"""Collective and point-to-point communication among the ranks of a job."""

from collectives.communicator import Communicator
from collectives.operations import Recv, Send
from collectives.world import init
from hixl.work import Work

__all__ = ["Communicator", "Recv", "Send", "Work", "init"]
