"""A hash of the files from which vLLM has just loaded a model."""

import hashlib
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import try_to_load_from_cache


def hash_checkpoint(config: Any) -> str:
    """Return the hash, or "" unless the files are known to be the ones that were loaded."""
    model, started_ns = config.model_config, config.instance_id.partition("_")[0]
    if config.load_config.load_format not in ("auto", "hf", "safetensors") or model.model_weights:
        return ""
    if not (folder := Path(model.model).absolute()).is_dir():
        revision = getattr(model.hf_config, "_commit_hash", None) or model.revision
        cache = config.load_config.download_dir
        cached = try_to_load_from_cache(model.model, "config.json", cache, revision)
        if not isinstance(cached, str):
            return ""
        folder = Path(cached).parent
    try:
        files = sorted([*folder.glob("*.safetensors"), *folder.glob("*.safetensors.index.json")])
        hashes = [(file.name, _hash_file(file)) for file in files]
        # Nothing may have been written, renamed or linked anew since vLLM began to start.
        paths = [folder, *files, *filter(Path.is_symlink, folder.parents)]
        changed_ns = max(
            stat(path).st_ctime_ns for path in paths for stat in (Path.stat, Path.lstat)
        )
    except OSError:
        return ""
    is_unchanged = started_ns.isdecimal() and changed_ns < int(started_ns)
    return xxhash.xxh3_128_hexdigest(repr(hashes).encode()) if files and is_unchanged else ""


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
