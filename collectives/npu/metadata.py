"""What `importlib.metadata` finds for the stand-in `torch_npu`."""

from importlib import metadata
from pathlib import Path
from typing import Any


class TorchNpuDistribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        version = metadata.version("torch").partition("+")[0]  # torch_npu's versions follow it
        return f"Name: torch_npu\nVersion: {version}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / str(path)
