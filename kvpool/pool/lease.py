"""`PrefixLease`: a lookup whose values stay in the pool."""

import os
import weakref

from hixl.base.closable import Closable
from kvpool.pool.connection import Connection
from kvpool.pool.connection_holds import check_ttl
from kvpool.pool.messages import LeasePrefix, Release
from kvpool.pool.session import Session, split_batch


class PrefixLease(Closable):
    """Keeps the values that a lookup has found from being evicted. `Client.lease` creates it.

    It ends when it is closed or has no references, when its time is over, or when its client closes
    or dies. `remove` and `invalidate` take leased values too.

    Attributes:
        count: How many keys were found before the first miss. It keeps their values.
    """

    def __init__(self, session: Session, keys: list[bytes], ttl_s: float) -> None:
        self.count, ttl_s = 0, check_ttl(ttl_s)
        self._holds: list[weakref.finalize[..., PrefixLease]] = []
        try:
            with session.suppress_lost_pool():
                pool = session.connect()
                for start, joined in split_batch(keys):
                    if self.count == start:
                        number = next(pool.hold_numbers)
                        release = weakref.ref(pool), number, os.getpid()
                        self._holds.append(weakref.finalize(self, _release, *release))
                        self.count += pool.call(LeasePrefix(number, joined, ttl_s))
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"<kvpool.PrefixLease of {self.count} values>"

    def close(self) -> None:
        """End the lease. Never blocks. Idempotent."""
        for release in reversed(self._holds):
            release()


def _release(connection: weakref.ref[Connection], number: int, pid: int) -> None:
    if (pool := connection()) is not None and os.getpid() == pid:
        pool.notify(Release(number))
