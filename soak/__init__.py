"""Fault injection and leak tests with real processes. `docs/soak.md` describes the method."""
