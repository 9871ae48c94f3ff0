"""Named sets of tensors, published once and used by any number of processes without a copy."""

from hixl.weights.listing import Listing, published
from hixl.weights.modules import Skipped
from hixl.weights.publisher import Publisher
from hixl.weights.reader import Weights, attach
from hixl.weights.rules import Concat, Select, Slice, Split, Stack, Transpose

__all__ = [
    "Concat",
    "Listing",
    "Publisher",
    "Select",
    "Skipped",
    "Slice",
    "Split",
    "Stack",
    "Transpose",
    "Weights",
    "attach",
    "published",
]
