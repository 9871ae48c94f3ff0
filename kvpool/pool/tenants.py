"""Tenants: their settings, and what keeps their keys apart.

Every client belongs to a tenant, by default "". The client mixes its tenant's name into its keys.
A *private* tenant is one that the pool has been given settings for. The pool does not trust its
clients, so it hashes their keys again itself, and gives them memory that no other tenant maps.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hixl.base.units import format_bytes
from hixl.errors import UsageError
from kvpool.keys import KEY_BYTES, VERSION_BYTES, digest
from kvpool.pool.index import Limits

MAX_TENANTS = 1024
MAX_TENANT_BYTES = 256  # of a name
_TAG_BYTES = 4  # the end of a private tenant's key. It tells whose a file on the disk is


@dataclass(frozen=True)
class Tenant:
    """The settings of one tenant of a `Pool`. Its values are in memory that no other tenant maps.

    Both sizes are of the pool's memory. The tenant gets the same fractions of the disk.

    Attributes:
        quota_bytes: The most that its values may take. By default all of the pool.
        share_bytes: While its values take no more than this, other tenants cannot evict them.
            Others may use the part that it does not need.
        address: A further address of the pool, such as a socket path for a container. A client
            that connects there is always this tenant.
        users: Names or ids of other users who may connect to `address`, which must be a path.
    """

    quota_bytes: int | None = None
    share_bytes: int = 0
    address: str | None = None
    users: Sequence[int | str] = ()


class Tenants:
    """The tenants of one pool. `private` has the settings of those that have any."""

    def __init__(self, private: Mapping[str, Tenant], capacity_bytes: int) -> None:
        if not isinstance(private, Mapping):
            raise UsageError("tenants must be a dict that maps each name to a kvpool.Tenant")
        self.private, self._capacity_bytes = dict(private), capacity_bytes
        self._names = {"": ""}
        for name, tenant in private.items():
            _check_settings(self.admit(name), tenant)
        if (total := sum(each.share_bytes for each in private.values())) > capacity_bytes:
            sizes = f"{format_bytes(total)}, but the pool has {format_bytes(capacity_bytes)}"
            raise UsageError(f"the tenants' shares add up to {sizes}")
        self._tags = {name: digest(name.encode(), b"tag", _TAG_BYTES) for name in private}
        self._by_tag = {tag: name for name, tag in self._tags.items()}
        if len(self._by_tag) < len(private):
            raise UsageError("two tenants' names have the same hash; rename one")

    def admit(self, name: str) -> str:
        """Check a client's tenant. Returns the one copy of the name that all its entries share."""
        if check_name(name) not in self._names and len(self._names) > MAX_TENANTS:
            raise UsageError(f"a pool has at most {MAX_TENANTS} tenants")
        return self._names.setdefault(name, name)

    def limits(self, tier_bytes: int) -> dict[str, Limits]:
        """Return each private tenant's part of a tier of this size."""
        whole = self._capacity_bytes
        return {
            name: Limits(
                tenant.share_bytes * tier_bytes // whole,
                min(tenant.quota_bytes or whole, whole) * tier_bytes // whole,
            )
            for name, tenant in self.private.items()
        }

    def stored_keys(self, tenant: str, keys: list[bytes]) -> list[bytes]:
        """Return the keys under which the tiers have the values that a client asks for."""
        if (tag := self._tags.get(tenant)) is None:
            return keys
        name = tenant.encode()
        return [digest(key + name, b"private", KEY_BYTES - _TAG_BYTES) + tag for key in keys]

    def stored_version(self, tenant: str, version: bytes) -> bytes:
        """Like `stored_keys`, for a version."""
        if len(version) != VERSION_BYTES:
            raise UsageError(f"a version has {VERSION_BYTES} bytes")
        if tenant not in self.private:
            return version
        return digest(version + tenant.encode(), b"private", VERSION_BYTES)

    def owner_of(self, stored_key: bytes) -> str:
        """Return the private tenant whose key this is, or else ""."""
        return self._by_tag.get(stored_key[-_TAG_BYTES:], "")


def check_name(name: str) -> str:
    """Return a tenant's name if it is valid."""
    if not isinstance(name, str) or not name.isprintable() or len(name.encode()) > MAX_TENANT_BYTES:
        limit = f"printable text of up to {MAX_TENANT_BYTES} bytes"
        raise UsageError(f"a tenant's name must be {limit}, unlike {name!r:.60}")
    return name


def _check_settings(name: str, tenant: Tenant) -> None:
    if not name or not isinstance(tenant, Tenant):
        raise UsageError(f"tenant {name!r} needs a name, and a kvpool.Tenant as its settings")
    quota, share = tenant.quota_bytes, tenant.share_bytes
    if not isinstance(share, int) or share < 0:
        raise UsageError(f"tenant {name!r}: its share must be a number of bytes, not {share!r}")
    if quota is not None and (not isinstance(quota, int) or quota < max(share, 1)):
        problem = f"its quota is {quota!r}, but must be positive and at least its share"
        raise UsageError(f"tenant {name!r}: {problem}")
    if tenant.users and tenant.address is None:
        raise UsageError(f"tenant {name!r} has users, so it needs an address of its own")
