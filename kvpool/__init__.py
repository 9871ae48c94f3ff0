"""The place in the layering for KV caches, beside `collectives`. It exports nothing yet."""

__all__: list[str] = []
