"""Downloads a model's checkpoint from the Hugging Face Hub."""

import re
from pathlib import Path

from hixl.errors import UsageError


def locate_checkpoint(path_or_model: str) -> Path:
    """Return a path unchanged. For a model id, download it if necessary and return its folder."""
    path = Path(path_or_model)
    is_model_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path_or_model, re.ASCII)
    if path.exists() or not is_model_id or path.suffix in (".safetensors", ".json"):
        return path
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise UsageError(
            f"there is no file {path_or_model!r}; to download a model, pip install 'hixl[models]'"
        ) from None
    try:
        wanted = ["*.safetensors", "*.safetensors.index.json"]
        return Path(snapshot_download(path_or_model, allow_patterns=wanted, ignore_patterns="*/*"))
    except Exception as error:  # from the hub's client, its HTTP library, or the disk
        cause = str(error).strip().partition("\n")[0]
        message = f"{path_or_model!r} is neither a file nor a model that can be fetched: {cause}"
        raise UsageError(message) from None
