"""HCCL rank tables: which device of which server each rank is."""

from collectives.ranktable.model import Fault, Placement, RankTable, RankTableError
from collectives.ranktable.reader import load, parse
from collectives.ranktable.writer import generate

__all__ = ["Fault", "Placement", "RankTable", "RankTableError", "generate", "load", "parse"]
