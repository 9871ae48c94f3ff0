"""A connected client, as the pool's handlers see it."""

from dataclasses import dataclass, field

from hixl import Region, rpc
from kvpool.pool.connection_holds import split_keys
from kvpool.pool.messages import Member
from kvpool.pool.tenants import Tenants


@dataclass(eq=False)
class Caller:
    connection: rpc.Connection
    name: str  # as `stats` shows it
    tenant: str
    is_confined: bool  # it came through its tenant's own address, and may learn nothing of others
    tenants: Tenants = field(repr=False)
    has_memory: bool = False  # whether it has mapped or opened the memory
    region: Region | None = None  # through which a client on the network reads and writes
    member: Member | None = None

    @property
    def visible_tenant(self) -> str | None:
        """The one tenant that it may see, or None for all."""
        return self.tenant if self.is_confined else None

    def keys(self, joined: bytes) -> list[bytes]:
        return self.tenants.stored_keys(self.tenant, split_keys(joined))

    def version(self, version: bytes) -> bytes:
        return self.tenants.stored_version(self.tenant, version)
