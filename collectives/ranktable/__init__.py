"""Read, check and write HCCL rank tables, which assign each rank to a device on a server."""

from collectives.ranktable.model import Fault, Placement, RankTable, RankTableError
from collectives.ranktable.reader import load, parse
from collectives.ranktable.writer import generate

__all__ = ["Fault", "Placement", "RankTable", "RankTableError", "generate", "load", "parse"]
