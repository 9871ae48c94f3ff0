"""What every owner of a resource has in common."""

from typing import Self


class Closable:
    """The end of a `with` block closes it."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
