"""Separate models of the lock-free protocols. They never read or run the code: docs/proofs.md.

Each model module has:

- `STEPS`: the memory order of each atomic access, and `True` for each other step that a mutant may
  leave out. They are copied from the source files that the module's docstring names.
- *Scenes*: generator functions that take the steps, and yield the checker's results.
- `MUTANTS`: for each scene, changes to the steps, each with the violation that it must cause.
  `None` leaves a step out.
"""
