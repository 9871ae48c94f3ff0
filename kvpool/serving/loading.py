"""Loads a model by its name."""

import importlib
import re
from collections.abc import Callable

from hixl.errors import UsageError
from kvpool.serving.model import Model


def load_model(name: str) -> Model:
    """Load a model for a `Worker`.

    Args:
        name: "toy" for a small NumPy transformer, a Hugging Face model's id or folder, or
            `module:function` for a function that returns your own `Model`.

    Returns:
        The model. A Hugging Face model is loaded in float32.

    Raises:
        UsageError: The model cannot be found or is not supported, or a package is missing.
    """
    if name == "toy":
        name = "kvpool.serving.toy:Toy"
    if not re.fullmatch(r"[\w.]+:\w+", name):
        try:
            from kvpool.serving.huggingface import HuggingFaceModel
        except ImportError as error:
            raise UsageError(f"{name!r} needs {error.name}: pip install 'hixl[models]'") from None
        return HuggingFaceModel.load(name)
    module, _, function = name.partition(":")
    try:
        make: Callable[[], Model] = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise UsageError(f"cannot load the model {name!r}: {error}") from None
    return make()
