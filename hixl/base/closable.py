"""The base class of objects that must be closed."""

from typing import Self


class Closable:
    """A context manager that calls `close` at the end of its `with` block."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
