"""`published`: the versions that exist on this host."""

from collections import Counter
from typing import NamedTuple

from hixl.weights import holders


class Listing(NamedTuple):
    """One version that exists on this host, as `published` lists it.

    Attributes:
        name: The name of the weights.
        version: The version's number.
        num_tensors: The number of tensor names.
        nbytes: The size of the tensors, as in `Weights.nbytes`.
        num_holders: The number of attachments, plus 1 if it is a running publisher's latest.
        has_publisher: Whether the name has a running publisher on this host.
    """

    name: str
    version: int
    num_tensors: int
    nbytes: int
    num_holders: int
    has_publisher: bool


def published() -> list[Listing]:
    """List the versions that this user's processes hold on this host.

    Returns:
        The versions, sorted by name, and newest first within a name.
    """
    found, with_publisher, described = holders.scan(), holders.keys_with_publisher(), {}
    counts = Counter((key, stamp) for key, stamp, _ in found)
    for holder in found:
        if holder[:2] not in described and (manifest := holders.describe(holder)):
            name, count = manifest.name, counts[holder.key, holder.stamp]
            sizes = len(manifest.names), manifest.nbytes, count
            described[holder[:2]] = Listing(
                name, manifest.version, *sizes, holder.key in with_publisher
            )
    return sorted(described.values(), key=lambda listing: listing.name)
