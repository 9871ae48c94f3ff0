"""Named sets of tensors, published once and used by any number of processes without a copy."""

from hixl.weights.modules import Skipped
from hixl.weights.publisher import Publisher
from hixl.weights.reader import Listing, Weights, attach, published

__all__ = ["Listing", "Publisher", "Skipped", "Weights", "attach", "published"]
