"""A storage backend that lets SGLang instances share KV through the pool. See docs/sglang.md."""

from kvpool.sglang.storage import HixlStorage

__all__ = ["HixlStorage"]
