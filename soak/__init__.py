"""The chaos run, and the run of a million operations. `docs/soak.md` gives the method."""
