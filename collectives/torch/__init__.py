"""Importing this makes `init_process_group("hixl")` work. Installing hixl does the same."""

from _hixl_autoload import register_backend
from collectives.torch.group import communicator_of

__all__ = ["communicator_of"]

register_backend()
