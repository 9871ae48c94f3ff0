"""A folder in which a scene's processes leave word. No kill can tear it, or leave it locked."""

import os
from pathlib import Path

import msgpack


class Board:
    def __init__(self, folder):
        self.folder = Path(folder)

    def post(self, topic, value):
        """Replace the topic's value."""
        draft = self.folder / f"draft-{os.getpid()}"
        draft.write_bytes(msgpack.packb(value))
        draft.replace(self.folder / topic)

    def append(self, topic, value):
        with open(self.folder / topic, "ab", buffering=0) as file:
            file.write(msgpack.packb(value))

    def values(self, topic):
        try:
            with open(self.folder / topic, "rb") as file:
                return list(msgpack.Unpacker(file, read_size=1 << 14))
        except FileNotFoundError:
            return []

    def latest(self, topic):
        return next(reversed(self.values(topic)), None)
