"""A connector that lets vLLM instances share KV through the pool. See docs/vllm.md."""

from kvpool.vllm.connector import HixlConnector

__all__ = ["HixlConnector"]
