"""The `torch.distributed` backend "hixl".

PyTorch registers it automatically when hixl is installed. If PyTorch's autoloading is off, import
this module first.
"""

from _hixl_autoload import register_backend
from collectives.torch.api import communicator_of
from collectives.torch.overlap import overlap_backend, overlap_collectives

__all__ = ["communicator_of", "overlap_backend", "overlap_collectives"]

register_backend()
