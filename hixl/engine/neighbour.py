"""Another name for the canary of `hixl.engine.local_peer`."""

from hixl.engine.local_peer import CANARY as CANARY
