"""A key-value store in a folder, for the processes of a trial.

A process that is killed cannot leave a value half written, or a lock held.
"""

import os
from pathlib import Path

import msgpack


class FileStore:
    def __init__(self, folder):
        self.folder = Path(folder)

    def post(self, topic, value):
        """Replace the topic's value."""
        temporary = self.folder / f"temporary-{os.getpid()}"
        temporary.write_bytes(msgpack.packb(value))
        temporary.replace(self.folder / topic)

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
