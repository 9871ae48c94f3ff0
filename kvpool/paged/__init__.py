"""Paged KV caches: their shapes, their blocks, and copies between caches."""
