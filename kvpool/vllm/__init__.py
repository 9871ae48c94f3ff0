"""A connector that lets vLLM instances share KV. See docs/vllm-kv.md."""

from kvpool.vllm.connector import HixlConnector

__all__ = ["HixlConnector"]
